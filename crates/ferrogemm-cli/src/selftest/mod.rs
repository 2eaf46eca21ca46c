//! `ferrogemm selftest`.

#[cfg(test)]
mod tests;

use std::env;
use std::io::Write;

use ferrogemm::internals::{KernelPath, Sample, driver_version, nvrtc, samples, wanted_nvcc};
use ferrogemm::{Error, Gpu, Settings, Stream};

use crate::{Result, parallel};

#[derive(clap::Args)]
pub struct Arguments {
    /// The GPU's CUDA ordinal
    #[arg(long, value_name = "ORDINAL", default_value = "0")]
    gpu: u32,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let gpu = Gpu::open(arguments.gpu)?;
    describe(&gpu, out)?;
    let (streams, families) = (streams(&gpu)?, families());
    parallel::run("compiling", streams.len() * families.len(), None, |index| {
        let (_, stream) = &streams[index / families.len()];
        let mut settings = stream.settings();
        settings.compile_only = true;
        // Whatever fails here fails again below, where it is reported.
        let _ = families[index % families.len()].results(&stream.clone().with_settings(settings));
        Ok(())
    })?;
    check(&streams, &families, out)
}

/// The operations' samples that are meant to be run.
fn families() -> Vec<Sample> {
    samples().filter(|sample| sample.tolerance.is_some()).copied().collect()
}

fn describe(gpu: &Gpu, out: &mut impl Write) -> Result<()> {
    let (spec, release) = (gpu.spec(), |(major, minor): (u32, u32)| format!("{major}.{minor}"));
    let compiler = match wanted_nvcc()? {
        Some(nvcc) => format!("nvcc {}", release(nvcc.version)),
        None => format!("NVRTC {}", release(nvrtc(Some(spec.capability))?.version)),
    };
    let (version, driver) = (env!("CARGO_PKG_VERSION"), release(driver_version()?));
    writeln!(
        out,
        "ferrogemm {version} on {}, CUDA {driver} driver, {compiler}",
        env::consts::ARCH
    )?;
    writeln!(
        out,
        "{}: capability {}, {} SMs, {} KiB of shared memory for a block",
        spec.name,
        release(spec.capability),
        spec.sm_count,
        spec.shared_bytes_per_block >> 10
    )?;
    Ok(())
}

/// A stream for each path that the GPU can take. The portable one comes first, since a fault in
/// a kernel spoils all later calls, and that is the path to fall back on.
fn streams(gpu: &Gpu) -> Result<Vec<(KernelPath, Stream)>> {
    let mut streams = Vec::new();
    for portable in [true, false] {
        let mut settings = Settings::default();
        settings.portable = portable;
        let path = KernelPath::of(gpu.spec(), &settings);
        if portable || path != KernelPath::Portable {
            streams.push((path, gpu.new_stream()?.with_settings(settings)));
        }
    }
    Ok(streams)
}

fn check(
    streams: &[(KernelPath, Stream)],
    families: &[Sample],
    out: &mut impl Write,
) -> Result<()> {
    let on_cpu = families.iter().map(|family| family.results(&Stream::cpu()));
    let expected = on_cpu.collect::<ferrogemm::Result<Vec<_>>>()?;
    let mut failures = 0;
    for (path, stream) in streams {
        writeln!(out, "\n{path} path")?;
        for (family, expected) in families.iter().zip(&expected) {
            // The name shows first, in case the kernel never ends.
            write!(out, "  {:<36}", family.name)?;
            out.flush()?;
            let results = family.results(stream);
            let fault = match &results {
                Ok(found) => difference(found, expected, family.tolerance.unwrap_or(0.0)),
                Err(error) => Some(error.to_string()),
            };
            failures += usize::from(fault.is_some());
            writeln!(out, "{}", fault.map_or("ok".into(), |fault| format!("FAIL: {fault}")))?;
            if matches!(results, Err(Error::Driver { .. })) {
                return Err("stopped at a driver error, which later checks would repeat".into());
            }
        }
    }
    let checks = streams.len() * families.len();
    if failures > 0 {
        return Err(format!("{failures} of {checks} checks failed").into());
    }
    Ok(writeln!(out, "\nAll {checks} checks passed.")?)
}

/// Describes the values that are further from the CPU's than `tolerance` times the largest of those.
fn difference(found: &[f32], expected: &[f32], tolerance: f32) -> Option<String> {
    let finite = expected.iter().filter(|value| value.is_finite());
    let allowed = tolerance * finite.fold(0.0, |largest, value| value.abs().max(largest));
    let is_right =
        |at: usize| found[at] == expected[at] || (found[at] - expected[at]).abs() <= allowed;
    let mut wrong = (0..expected.len()).filter(|&at| !is_right(at));
    let first = wrong.next()?;
    Some(format!(
        "{} of {} values differ; value {first} is {}, and {} on the CPU",
        1 + wrong.count(),
        expected.len(),
        found[first],
        expected[first]
    ))
}
