//! Times the planner's candidates on a GPU, to check and fit its cost model.

mod case;
mod fit;
mod measure;

use std::collections::HashSet;
use std::error::Error;

use case::Case;
use ferrogemm::internals::{BuildOptions, GemmPlan, KernelSpec, compile};
use ferrogemm::{DeviceSpec, Gpu};
use rayon::prelude::*;

type Work = Vec<(Case, Vec<GemmPlan>)>;

fn read_cases(device: &DeviceSpec, most: usize) -> Result<Work, Box<dyn Error>> {
    let mut work = Vec::new();
    for line in std::io::stdin().lines() {
        let case: Case = line?.parse()?;
        let mut plans = case.candidates(device)?;
        if let Ok(only) = std::env::var("ONLY") {
            plans.retain(|plan| only.split(',').any(|name| plan.tiling.to_string() == name));
        }
        let cutoff = 1.6 * plans[0].microseconds;
        plans.retain(|plan| plan.microseconds <= cutoff || std::env::var("ONLY").is_ok());
        plans.truncate(most);
        work.push((case, plans));
    }
    Ok(work)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["time", most] => {
            let gpu = Gpu::open(0)?;
            measure::measure(&gpu, &read_cases(gpu.spec(), most.parse()?)?)?;
        }
        ["fit", gpu] => fit::fit(std::io::stdin().lines(), &DeviceSpec::named(gpu)?)?,
        [verb @ ("list" | "compile"), most] => {
            let work = read_cases(&DeviceSpec::named("h100")?, most.parse()?)?;
            let kernels: HashSet<_> =
                work.iter().flat_map(|(_, plans)| plans).map(|plan| plan.kernel).collect();
            for (case, plans) in &work {
                println!(
                    "{case}: {} plans, {} {:.1}",
                    plans.len(),
                    plans[0].tiling,
                    plans[0].microseconds
                );
            }
            println!("{} kernels", kernels.len());
            kernels.par_iter().filter(|_| verb == "compile").try_for_each(|kernel| {
                let start = std::time::Instant::now();
                let artifact = compile(kernel, (9, 0), BuildOptions::default())?;
                std::fs::write(format!("/tmp/cubins/{}.cubin", kernel.name()), &artifact.cubin)
                    .ok();
                println!(
                    "{} {:?} {:.2?}",
                    kernel.name(),
                    artifact.report().unwrap_or_default(),
                    start.elapsed()
                );
                ferrogemm::Result::Ok(())
            })?;
        }
        _ => return Err("usage: ferrogemm-sweep time MOST < cases".into()),
    }
    Ok(())
}
