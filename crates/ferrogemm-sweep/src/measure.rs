//! Times candidates on the GPU.

use std::time::{Duration, Instant};

use ferrogemm::internals::{Plan, Timer};
use ferrogemm::{E4M3, Element, Gpu, Result, Stream, bf16};
use rayon::prelude::*;

use crate::case::Case;
use crate::condition::Condition;
use crate::noise::noise;
use crate::pools::Pools;

const GRAPH_MICROSECONDS: f32 = 500.0;
/// Longer products may draw all the power that the card has.
const HOT_MICROSECONDS: f32 = 25.0;
const ROUNDS: usize = 3;
const PATTERN_LEN: usize = 4_000_037;

/// The pool lives as long as the process.
fn pool<T: Element>(gpu: &Gpu, bytes: usize, value: impl Fn(f32) -> T) -> Result<u64> {
    let pattern: Vec<T> = (0..PATTERN_LEN).map(|index| value(noise(index))).collect();
    // SAFETY: elements are plain bytes.
    let pattern = unsafe {
        std::slice::from_raw_parts(pattern.as_ptr().cast::<u8>(), size_of_val(&*pattern))
    };
    let address = gpu.driver().allocate(bytes + pattern.len())?;
    for offset in (0..bytes).step_by(pattern.len()) {
        // SAFETY: the allocation has room for a whole last pattern.
        unsafe {
            gpu.driver().copy_to_device(address + offset as u64, pattern, Default::default())?
        };
    }
    Ok(address)
}

/// The median seconds of one call for each plan.
fn time(stream: &Stream, pools: Pools, case: &Case, plans: &[Plan]) -> Result<Vec<f64>> {
    let calls = ((GRAPH_MICROSECONDS / plans[0].microseconds()).ceil() as usize).max(case.copies());
    let forced = |plan: &Plan| {
        let mut settings = stream.settings();
        settings.dependent_launch = case.condition != Condition::Alone;
        settings.force(Some(plan.name()));
        stream.clone().with_settings(settings)
    };
    // Sustained load would lower the clocks below those of the benchmark's short bursts.
    let graph = Duration::from_secs_f32(calls as f32 * plans[0].microseconds() / 1e6);
    let pause = graph.mul_f32(if plans[0].microseconds() > HOT_MICROSECONDS { 4.0 } else { 0.6 });
    let timer = Timer { calls, rounds: ROUNDS, pause };
    let streams: Vec<_> = plans.iter().map(forced).collect();
    // SAFETY: the pools were sized for every case, and are never freed.
    unsafe { timer.seconds_per_call(&streams, |stream, call| case.run(stream, pools, call)) }
}

/// Prints a line for each plan: the case, its name and its time in microseconds.
pub fn measure(gpu: &Gpu, work: &[(Case, Vec<Plan>)]) -> Result<()> {
    let start = Instant::now();
    work.par_iter()
        .flat_map(|(_, plans)| plans)
        .try_for_each(|plan| gpu.function(&plan.kernel()).map(drop))?;
    eprintln!("{} kernels ready after {:.1?}", gpu.loaded_kernels(), start.elapsed());

    let most = |part: usize| {
        work.iter().map(|(case, _)| case.bytes()[part] * case.copies()).max().unwrap_or(0)
    };
    let pools = Pools {
        codes: pool(gpu, most(0), |x| E4M3::from_f32(x * 160.0))?,
        halves: pool(gpu, most(0), bf16::from_f32)?,
        scales: pool(gpu, most(1), |x| 0.006 + 0.0005 * x)?,
        // Like those of Gaussian weights, they seldom differ by more than a step.
        scale_codes: pool(gpu, most(1), |x| (120.0 + 0.4 * x) as u8)?,
        out: pool(gpu, most(2), |x| x)?,
        offsets: pool(gpu, 4 << 20, |_| 0)?,
    };
    let stream = gpu.new_stream()?;
    for (case, plans) in work {
        let offsets: Vec<u8> = case.entries.iter().flat_map(|entry| entry.to_le_bytes()).collect();
        // SAFETY: a case has fewer than 2^20 entries.
        unsafe { gpu.driver().copy_to_device(pools.offsets, &offsets, Default::default())? };
        for (plan, seconds) in plans.iter().zip(time(&stream, pools, case, plans)?) {
            println!("{case}\t{}\t{:.2}", plan.name(), seconds * 1e6);
        }
    }
    eprintln!("finished after {:.1?}", start.elapsed());
    Ok(())
}
