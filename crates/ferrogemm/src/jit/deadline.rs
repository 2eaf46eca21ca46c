//! Keeps a compile that never ends from hanging its caller.
//!
//! NVRTC cannot be interrupted, so each compile has a thread of its own, which callers may give up on.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::Artifact;
use super::entry::Key;
use super::environment::TIMEOUT_VARIABLE;
use super::nvrtc::Request;
use crate::{Error, Result};

/// NVRTC recurses deeply, and is usually given a main thread's stack.
const STACK_BYTES: usize = 8 << 20;

type Attempts = BTreeMap<[u8; 32], Arc<Attempt>>;

/// Compiles whose outcome no caller has taken yet.
static ATTEMPTS: Mutex<Attempts> = Mutex::new(BTreeMap::new());

/// Those still in the compiler. Unlike a lock, this can be read after a fork.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

fn attempts() -> MutexGuard<'static, Attempts> {
    ATTEMPTS.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Attempt {
    start: Instant,
    outcome: Mutex<Option<Result<Artifact>>>,
    ended: Condvar,
}

/// What `build` gives, unless that takes too long. While an overdue build runs on, the same request
/// fails at once and starts no other. If it ends after all, the next request gets its outcome.
pub(super) fn within_deadline(
    timeout: Duration,
    request: Request,
    build: fn(&Request) -> Result<Artifact>,
) -> Result<Artifact> {
    let (kernel, key) = (request.name.clone(), *Key::new(&request, "").0.as_bytes());
    let attempt = match attempts().entry(key) {
        Entry::Occupied(entry) => entry.get().clone(),
        Entry::Vacant(entry) => entry.insert(Attempt::start(request, build)?).clone(),
    };
    let Some(outcome) = attempt.wait(timeout) else {
        guard_exit();
        let log = format!(
            "The compiler did not finish within {} s. {TIMEOUT_VARIABLE} sets that limit. If it \
             never ends, try another release of NVRTC, or FERROGEMM_PORTABLE=1.",
            timeout.as_secs_f64()
        );
        return Err(Error::Compile { kernel, log });
    };
    attempts().retain(|_, other| !Arc::ptr_eq(other, &attempt));
    outcome
}

impl Attempt {
    fn start(request: Request, build: fn(&Request) -> Result<Artifact>) -> Result<Arc<Self>> {
        let (outcome, ended) = (Mutex::default(), Condvar::new());
        let attempt = Arc::new(Self { start: Instant::now(), outcome, ended });
        let (shared, kernel) = (attempt.clone(), request.name.clone());
        let run = move || {
            RUNNING.fetch_add(1, Ordering::SeqCst);
            let outcome = catch_unwind(|| build(&request)).unwrap_or_else(|_| {
                Err(Error::Compile { kernel: request.name, log: "Its thread panicked.".into() })
            });
            RUNNING.fetch_sub(1, Ordering::SeqCst);
            *shared.outcome.lock().unwrap_or_else(PoisonError::into_inner) = Some(outcome);
            shared.ended.notify_all();
        };
        let thread = thread::Builder::new().name("ferrogemm-jit".into()).stack_size(STACK_BYTES);
        match thread.spawn(run) {
            Ok(_) => Ok(attempt),
            Err(error) => {
                Err(Error::Compile { kernel, log: format!("No thread started: {error}") })
            }
        }
    }

    /// `None` once `timeout` has passed since the start.
    fn wait(&self, timeout: Duration) -> Option<Result<Artifact>> {
        let outcome = self.outcome.lock().unwrap_or_else(PoisonError::into_inner);
        let left = timeout.saturating_sub(self.start.elapsed());
        let waited = self.ended.wait_timeout_while(outcome, left, |outcome| outcome.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.clone()
    }
}

/// NVRTC's destructors crash a process that exits while a compile runs on, so that exit skips them.
pub(crate) fn guard_exit() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    exit::guard();
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod exit {
    use std::ffi::{c_int, c_void};
    use std::ptr;
    use std::sync::Once;

    use super::{Ordering, RUNNING};

    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }

    /// Handlers run last first, so this one comes before those of NVRTC, which is loaded by now.
    pub fn guard() {
        static GUARDED: Once = Once::new();
        // SAFETY: the handler ignores its argument.
        GUARDED.call_once(|| _ = unsafe { on_exit(leave_at_once, ptr::null_mut()) });
    }

    extern "C" fn leave_at_once(status: c_int, _: *mut c_void) {
        if RUNNING.load(Ordering::SeqCst) > 0 {
            // SAFETY: a null stream means all of them, and the process is ending anyway.
            unsafe {
                libc::fflush(ptr::null_mut());
                libc::_exit(status);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::sync::atomic::AtomicU32;

    use super::*;
    use crate::jit::BuildOptions;
    use crate::jit::compile::request;

    const LONG: Duration = Duration::from_secs(600);

    fn named(name: &str) -> Request {
        request(name.into(), String::new(), (9, 0), BuildOptions::default())
    }

    #[test]
    fn an_overdue_compile_runs_once_holds_up_no_other_and_is_used_if_it_ends() {
        static STARTS: AtomicU32 = AtomicU32::new(0);
        static RELEASE: Barrier = Barrier::new(2);
        let stuck = |_: &Request| {
            STARTS.fetch_add(1, Ordering::Relaxed);
            RELEASE.wait();
            Ok(Artifact { log: "late".into(), ..Artifact::default() })
        };
        for _ in 0..3 {
            let error =
                within_deadline(Duration::from_millis(1), named("stuck"), stuck).unwrap_err();
            assert!(
                matches!(&error, Error::Compile { kernel, .. } if kernel == "stuck"),
                "{error}"
            );
        }
        within_deadline(LONG, named("other"), |_| Ok(Artifact::default())).unwrap();
        RELEASE.wait();
        assert_eq!(within_deadline(LONG, named("stuck"), stuck).unwrap().log, "late");
        assert_eq!(STARTS.load(Ordering::Relaxed), 1);
    }

    #[test]
    fn a_panic_is_an_error_and_is_not_remembered() {
        let error = within_deadline(LONG, named("panics"), |_| panic!("planted")).unwrap_err();
        assert!(matches!(error, Error::Compile { .. }));
        within_deadline(LONG, named("panics"), |_| Ok(Artifact::default())).unwrap();
    }
}
