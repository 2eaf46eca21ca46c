//! `ferrogemm tune`.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use clap::value_parser;
use ferrogemm::internals::{Plan, Planned, ProductCase, ProductKind, Tuning};
use ferrogemm::{Gpu, Settings, Stream};

use crate::bench::Workload;
use crate::cache::NO_FOLDER;
use crate::case::{Grouping, KindParser, Shape, without_memory};
use crate::{Result, parallel};

/// A smaller gain over the planner's own choice may be noise.
const LEAST_GAIN: f64 = 1.01;

#[derive(clap::Args)]
pub struct Arguments {
    /// Sizes to tune, such as 16x7168x2048
    #[arg(value_name = "MxNxK", required = true)]
    shapes: Vec<Shape>,
    /// Operations to tune, separated by commas: names, or two formats such as row:row
    #[arg(long = "op", value_name = "OP", value_delimiter = ',', default_value = "fp8", value_parser = KindParser)]
    ops: Vec<ProductKind>,
    #[command(flatten)]
    grouping: Grouping,
    /// How many of the likeliest plans to time for each
    #[arg(long, value_name = "COUNT", default_value = "24", value_parser = value_parser!(u32).range(1..))]
    candidates: u32,
    /// The most multiprocessors to use
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    sm_limit: Option<u32>,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    let path = Tuning::path().ok_or(NO_FOLDER)?;
    // A file that cannot be read or replaced should not cost minutes of timing first.
    update(&path, |_| Ok(()))?;
    let gpu = Gpu::open(0)?;
    let mut settings = Settings::default();
    settings.sm_limit = arguments.sm_limit;
    let stream = gpu.new_stream()?.with_settings(settings);
    writeln!(out, "{}, into {}\n", gpu.spec().name, path.display())?;
    for &op in &arguments.ops {
        for &shape in &arguments.shapes {
            let case = arguments.grouping.case(op, shape);
            let Winner { op, sizes, plan, untuned, tuned } =
                tune(&case, &gpu, &stream, arguments.candidates)
                    .map_err(|error| format!("{case}: {error}"))?;
            update(&path, |tuning| tuning.insert(gpu.spec(), &settings, &op, sizes, &plan))?;
            writeln!(out, "{case}: {:.1} us, tuned {:.1} us, {plan}", untuned * 1e6, tuned * 1e6)?;
        }
    }
    Ok(())
}

/// An entry of the file, with the seconds that the planner's own choice takes, and that its plan does.
struct Winner {
    op: String,
    sizes: [u32; 3],
    plan: String,
    untuned: f64,
    tuned: f64,
}

fn tune(case: &ProductCase, gpu: &Gpu, stream: &Stream, most: u32) -> Result<Winner> {
    // SAFETY: it is only planned for.
    let (gemm, output) = unsafe { without_memory(case)? };
    let entry = gemm.tuning_entry(gpu.spec(), stream.settings(), &output)?;
    let (op, sizes) = entry.ok_or("the tuning file cannot hold it")?;
    let mut plans = gemm.ranked(gpu.spec(), stream.settings(), &output)?;
    plans.truncate(most as usize);
    if plans.is_empty() {
        return Err("no kernel can compute it".into());
    }
    parallel::run("compiling", plans.len(), None, |index| {
        gpu.function(&plans[index].kernel()).map(drop)
    })?;

    let forced = |plan: &Plan| {
        let mut settings = stream.settings();
        settings.force(Some(plan.name()));
        stream.clone().with_settings(settings)
    };
    let streams: Vec<_> = plans.iter().map(forced).collect();
    let seconds = Workload::new(case, stream)?.seconds_per_call(&streams)?;
    let best = winner(&seconds);
    Workload::new(case, &streams[best])?.verify()?;
    Ok(Winner { op, sizes, plan: plans[best].name(), untuned: seconds[0], tuned: seconds[best] })
}

/// The first time is that of the planner's own choice.
fn winner(seconds: &[f64]) -> usize {
    let handicapped = |index: usize| seconds[index] * if index == 0 { 1.0 } else { LEAST_GAIN };
    (0..seconds.len()).min_by(|&a, &b| handicapped(a).total_cmp(&handicapped(b))).unwrap_or(0)
}

/// Changes the file in one step, and loses nothing that another process adds meanwhile.
fn update(path: &Path, change: impl FnOnce(&mut Tuning) -> ferrogemm::Result<()>) -> Result<()> {
    let unwritable = |error| format!("cannot write {}: {error}", path.display());
    path.parent().map(fs::create_dir_all).transpose().map_err(unwritable)?;
    let lock = File::create(path.with_extension("lock")).map_err(unwritable)?;
    lock.lock().map_err(unwritable)?;
    let mut tuning = Tuning::read(path)?;
    change(&mut tuning)?;
    let partial = path.with_extension("partial");
    fs::write(&partial, tuning.to_string()).map_err(unwritable)?;
    Ok(fs::rename(partial, path).map_err(unwritable)?)
}

#[cfg(test)]
mod tests {
    use ferrogemm::DeviceSpec;

    use super::*;

    #[test]
    fn only_a_clear_gain_displaces_the_planners_choice() {
        assert_eq!(winner(&[10.0, 9.95, 11.0]), 0);
        assert_eq!(winner(&[10.0, 9.5, 9.4]), 2);
    }

    #[test]
    fn writers_at_the_same_time_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let (path, h100) =
            (&folder.path().join("new/tuning.txt"), &DeviceSpec::named("h100").unwrap());
        std::thread::scope(|scope| {
            for m in 1..=8 {
                let insert = move |tuning: &mut Tuning| {
                    tuning.insert(h100, &Settings::default(), "fp8", [m, 2, 3], "64x8")
                };
                scope.spawn(move || update(path, insert).unwrap());
            }
        });
        assert_eq!(fs::read_to_string(path).unwrap().lines().count(), 9);
    }
}
