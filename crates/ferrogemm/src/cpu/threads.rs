//! Sharing tasks among the cores.
//!
//! Threads last for one call. A pool would hang in a forked child, which inherits its state but
//! none of its threads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

/// Elements that a thread must convert, or an equal effort, to repay its start.
const WORK_PER_THREAD: usize = 1 << 18;

/// How many threads the effort of converting `elements` deserves.
pub(super) fn worthwhile(elements: usize) -> usize {
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        CORES.store(thread::available_parallelism().map_or(1, usize::from), Relaxed);
    }
    (elements / WORK_PER_THREAD).clamp(1, CORES.load(Relaxed))
}

/// Runs `task` for each index within `counts`, on one thread for each of the `workspaces`.
pub(super) fn for_each<W: Send>(
    counts: [usize; 3],
    workspaces: impl IntoIterator<Item = W>,
    task: impl Fn(&mut W, [usize; 3]) + Sync,
) {
    let [outer, middle, inner] = counts;
    let total = outer * middle * inner;
    let next = AtomicUsize::new(0);
    let work = |mut workspace: W| {
        loop {
            let index = next.fetch_add(1, Relaxed);
            if index >= total {
                break;
            }
            task(&mut workspace, [index / inner / middle, index / inner % middle, index % inner]);
        }
    };
    let mut workspaces = workspaces.into_iter().take(total);
    let Some(own) = workspaces.next() else { return };
    thread::scope(|scope| {
        for workspace in workspaces {
            // The tasks of a thread that cannot start fall to the others.
            if thread::Builder::new().spawn_scoped(scope, || work(workspace)).is_err() {
                break;
            }
        }
        work(own);
    });
}
