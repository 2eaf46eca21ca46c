//! Times the planner's candidates on a GPU, to check and fit its cost model.

mod case;
mod condition;
mod fit;
mod measure;
mod noise;
mod pools;

use std::collections::HashSet;
use std::error::Error;
use std::io::stdin;

use case::Case;
use ferrogemm::internals::{BuildOptions, KernelSpec, Plan, compile};
use ferrogemm::{DeviceSpec, Gpu};
use rayon::prelude::*;

const USAGE: &str = "usage:
  ferrogemm-sweep time MOST < cases      time each case's MOST likeliest plans on the first GPU
  ferrogemm-sweep compile MOST < cases   compile those plans for an H100, and list any that spill
  ferrogemm-sweep fit GPU < times        fit the cost model to times taken on the named GPU
  ferrogemm-sweep fit GPU PREFIX < times fit only the coefficients whose names start so";

type Work = Vec<(Case, Vec<Plan>)>;

fn read_cases(device: &DeviceSpec, most: usize) -> Result<Work, Box<dyn Error>> {
    let mut work = Vec::new();
    for line in stdin().lines() {
        let case: Case = line?.parse()?;
        let [mut plans, others] = case.candidates(device)?;
        plans.truncate(most.max(1));
        // These show whether the route is the right one.
        plans.extend(others.into_iter().take(most / 4));
        work.push((case, plans));
    }
    Ok(work)
}

fn list_spills(work: &Work, device: &DeviceSpec) -> ferrogemm::Result<()> {
    let plans = work.iter().flat_map(|(_, plans)| plans);
    let distinct: HashSet<_> = plans.map(Plan::kernel).collect();
    distinct.par_iter().try_for_each(|kernel| {
        let report = compile(kernel, device.capability, BuildOptions::default())?.report();
        if let Some(report) = report.filter(|report| !report.is_clean()) {
            println!("{}: {report:?}", kernel.name());
        }
        Ok(())
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["time", most] => {
            let gpu = Gpu::open(0)?;
            measure::measure(&gpu, &read_cases(gpu.spec(), most.parse()?)?)?;
        }
        ["compile", most] => {
            let device = DeviceSpec::named("h100")?;
            list_spills(&read_cases(&device, most.parse()?)?, &device)?;
        }
        ["fit", gpu] => fit::fit(stdin().lines(), &DeviceSpec::named(gpu)?, "")?,
        ["fit", gpu, prefix] => fit::fit(stdin().lines(), &DeviceSpec::named(gpu)?, prefix)?,
        _ => {
            eprintln!("{USAGE}");
            std::process::exit(2);
        }
    }
    Ok(())
}
