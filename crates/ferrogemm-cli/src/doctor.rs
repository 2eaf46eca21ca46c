//! `ferrogemm doctor`.

use std::io::Write;
use std::{env, thread};

use ferrogemm::internals::{DiskCache, ProductCase, Tuning, driver_version, nvrtc, wanted_nvcc};
use ferrogemm::{Gpu, Stream};

use crate::bench::Workload;
use crate::case::USUAL_KINDS;
use crate::{Result, cache};

/// From this release on, the compiler overlaps FP8 promotion with the tensor cores well.
const ADVISED_NVRTC: (u32, u32) = (12, 9);

enum Finding {
    Fine(String),
    /// Something is missing, but all of this machine's devices work without it.
    Note(String),
    Fault(String),
}

pub fn run(out: &mut impl Write) -> Result<()> {
    writeln!(out, "ferrogemm {}", env!("CARGO_PKG_VERSION"))?;
    let mut faults = Vec::new();
    let mut report = |subject: &str, finding| {
        let (verdict, text) = match finding {
            Finding::Fine(text) => ("ok", text),
            Finding::Note(text) => ("note", text),
            Finding::Fault(text) => {
                faults.push(subject.to_owned());
                ("FAIL", text)
            }
        };
        writeln!(out, "{verdict:<5} {subject:<7} {}", text.replace('\n', "\n              "))
    };
    let gpu_count = Gpu::count();
    report("cpu", check_products(&cpu_name(), &Stream::cpu()))?;
    report("driver", check_driver(gpu_count))?;
    report("nvrtc", check_compiler(gpu_count))?;
    match wanted_nvcc() {
        Ok(None) => {}
        Ok(Some(nvcc)) => {
            let ((major, minor), path) = (nvcc.version, nvcc.path.display());
            report("nvcc", Finding::Fine(format!("{major}.{minor} from {path}, used first")))?;
        }
        Err(error) => report("nvcc", Finding::Fault(error.to_string()))?,
    }
    report("cache", check_cache())?;
    if let Some(path) = Tuning::path().filter(|path| path.exists()) {
        let finding = match Tuning::read(&path) {
            Ok(_) => Finding::Fine(path.display().to_string()),
            Err(error) => Finding::Fault(error.to_string()),
        };
        report("tuning", finding)?;
    }
    for ordinal in 0..gpu_count {
        let finding = check_gpu(ordinal).unwrap_or_else(|error| Finding::Fault(error.to_string()));
        report(&format!("cuda:{ordinal}"), finding)?;
    }
    if faults.is_empty() { Ok(()) } else { Err(format!("failed: {}", faults.join(", ")).into()) }
}

pub fn cpu_name() -> String {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    format!("{}, {cores} core{}", env::consts::ARCH, if cores == 1 { "" } else { "s" })
}

fn check_driver(gpu_count: u32) -> Finding {
    let devices = if gpu_count == 0 { Gpu::open(0).map(drop) } else { Ok(()) };
    match devices.and_then(|()| driver_version()) {
        Ok((major, minor)) => Finding::Fine(format!("CUDA {major}.{minor}")),
        Err(error) => Finding::Note(format!("only the CPU can be used: {error}")),
    }
}

fn check_compiler(gpu_count: u32) -> Finding {
    match nvrtc(Gpu::open(0).ok().map(|gpu| gpu.spec().capability)) {
        Ok(nvrtc) => {
            let (major, minor) = nvrtc.version;
            let text = format!("{major}.{minor} from {}", nvrtc.path.display());
            if nvrtc.version >= ADVISED_NVRTC {
                return Finding::Fine(text);
            }
            let (major, minor) = ADVISED_NVRTC;
            Finding::Note(format!("{text}; {major}.{minor} or later makes faster FP8 kernels"))
        }
        Err(error) if gpu_count == 0 => Finding::Note(format!("only GPUs need it. {error}")),
        Err(error) if matches!(wanted_nvcc(), Ok(Some(_))) => Finding::Note(error.to_string()),
        Err(error) => Finding::Fault(error.to_string()),
    }
}

fn check_cache() -> Finding {
    let uncached = |reason| Finding::Note(format!("every process will compile anew: {reason}"));
    let Some(cache) = DiskCache::current() else {
        return uncached(cache::NO_FOLDER.to_owned());
    };
    let folder = cache.folder().display();
    match cache.check_writable().and_then(|()| cache.entries()) {
        Ok(entries) => Finding::Fine(format!("{} in {folder}", cache::summary(&entries))),
        Err(error) => uncached(format!("{folder}: {error}")),
    }
}

fn check_gpu(ordinal: u32) -> Result<Finding> {
    let gpu = Gpu::open(ordinal)?;
    let (spec, (major, minor)) = (gpu.spec(), gpu.spec().capability);
    let name = format!("{}, sm_{major}{minor}, {} SMs", spec.name, spec.sm_count);
    Ok(check_products(&name, &gpu.new_stream()?))
}

fn check_products(device: &str, stream: &Stream) -> Finding {
    for kind in USUAL_KINDS {
        let case = ProductCase { kind, shape: [64, 256, 512], groups: None };
        if let Err(error) = Workload::new(&case, stream).and_then(|mut work| work.verify()) {
            return Finding::Fault(format!("{device}; {case}: {error}"));
        }
    }
    Finding::Fine(format!("{device}; FP8 and BF16 products match float64"))
}
