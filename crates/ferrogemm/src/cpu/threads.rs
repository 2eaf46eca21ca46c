//! Sharing tasks among the cores.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::{process, ptr, thread};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// Elements that a thread must convert, or an equal effort, to repay waking it.
const WORK_PER_THREAD: usize = 1 << 18;

fn cores() -> usize {
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Relaxed) == 0 {
        CORES.store(thread::available_parallelism().map_or(1, usize::from), Relaxed);
    }
    CORES.load(Relaxed)
}

/// How many threads the effort of converting `elements` deserves.
pub(crate) fn worthwhile(elements: usize) -> usize {
    (elements / WORK_PER_THREAD).clamp(1, cores())
}

/// The threads that help callers, unless they cannot start. A forked child inherits the pool but
/// none of its threads, and perhaps a held lock, so each process makes its own without locking.
fn helpers() -> Option<&'static ThreadPool> {
    static POOL: AtomicPtr<(u32, ThreadPool)> = AtomicPtr::new(ptr::null_mut());
    let known = POOL.load(Acquire);
    // SAFETY: a published pool is never freed.
    if let Some((owner, pool)) = unsafe { known.as_ref() }
        && *owner == process::id()
    {
        return Some(pool);
    }
    let builder = ThreadPoolBuilder::new().num_threads((cores() - 1).max(1));
    let pool = builder.thread_name(|_| "ferrogemm".into()).build().ok()?;
    let made = Box::into_raw(Box::new((process::id(), pool)));
    if POOL.compare_exchange(known, made, AcqRel, Acquire).is_err() {
        // SAFETY: another thread was quicker, so this pool was never published.
        drop(unsafe { Box::from_raw(made) });
    }
    helpers()
}

/// Runs `task` for each index within `counts`, on one thread for each of the `workspaces`.
pub(crate) fn for_each<W: Send>(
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
    let mut workspaces = workspaces.into_iter().take(total).peekable();
    let Some(own) = workspaces.next() else { return };
    let Some(helpers) = workspaces.peek().and_then(|_| helpers()) else { return work(own) };
    helpers.in_place_scope(|scope| {
        let work = &work;
        workspaces.for_each(|workspace| scope.spawn(move |_| work(workspace)));
        work(own);
    });
}
