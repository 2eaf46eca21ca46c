//! Work on several threads, under a progress bar.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::Result;

/// Runs `work` for each index below `count`, until one fails. `jobs` defaults to the cores.
pub fn run(
    activity: &'static str,
    count: usize,
    jobs: Option<NonZeroUsize>,
    work: impl Fn(usize) -> ferrogemm::Result<()> + Sync,
) -> Result<()> {
    let progress = ProgressBar::new(count as u64)
        .with_style(ProgressStyle::with_template("{msg} {bar:30} {pos}/{len}, {eta} left")?)
        .with_message(activity)
        .with_finish(ProgressFinish::AndClear);
    let next = AtomicUsize::new(0);
    let worker = || -> ferrogemm::Result<()> {
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            if index >= count {
                return Ok(());
            }
            work(index).inspect_err(|_| next.store(count, Ordering::Relaxed))?;
            progress.inc(1);
        }
    };
    let jobs = jobs.or(thread::available_parallelism().ok()).map_or(1, usize::from);
    thread::scope(|scope| {
        let start = |_| thread::Builder::new().spawn_scoped(scope, worker);
        let workers: std::io::Result<Vec<_>> = (0..jobs.min(count)).map(start).collect();
        workers?.into_iter().try_for_each(|worker| {
            Ok(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })
    })
}
