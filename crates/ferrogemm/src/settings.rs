//! The settings that work runs under.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::{Mutex, PoisonError};

/// Choices that apply to every operation on a [`Stream`](crate::Stream).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Settings {
    /// The most multiprocessors that a GEMM may occupy, leaving the rest to other streams.
    pub sm_limit: Option<u32>,
    /// Whether a kernel may start up while the one before it finishes (programmatic dependent
    /// launch). It never reads or writes data early. On by default; cards before Hopper ignore it.
    pub dependent_launch: bool,
    /// Makes the bits of an output row independent of the other rows, of their number and of
    /// `sm_limit`, by fixing the order of every sum. Small products get slower. Off by default;
    /// the same call gives the same bits either way.
    pub batch_invariant: bool,
    /// Checks arguments, and compiles and loads kernels, but launches none, so outputs stay as they
    /// are. The CPU has nothing to compile and computes as usual. Off by default.
    pub compile_only: bool,
    /// Takes the kernels that run on every card from Ampere on, even where there are tuned ones.
    /// Off by default. `FERROGEMM_PORTABLE=1` does the same for the whole process.
    pub portable: bool,
    /// Lets Hopper's tensor cores keep the totals of an FP8 product whose scales are constant along
    /// K. That is faster, but they keep only about 14 bits. Off by default.
    pub fast_accumulation: bool,
    /// See [`Settings::force`].
    pub(crate) forced: Option<&'static str>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sm_limit: None,
            dependent_launch: true,
            batch_invariant: false,
            compile_only: false,
            portable: false,
            fast_accumulation: false,
            forced: None,
        }
    }
}

impl Settings {
    /// Overrides every planner with the plan of this name, for tests and tuning. A call that has no
    /// such plan fails. Names are those that `ferrogemm explain` prints and the tuning file holds.
    #[doc(hidden)]
    pub fn force(&mut self, plan: Option<impl Display>) {
        // Each name is kept for good, so that settings stay small and `Copy`.
        static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        self.forced = plan.map(|plan| {
            let name = plan.to_string();
            let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
            let kept = names.get(&*name).copied().unwrap_or_else(|| name.leak());
            names.insert(kept);
            kept
        });
    }

    /// The name that [`Settings::force`] was given.
    #[doc(hidden)]
    pub fn forced(&self) -> Option<&'static str> {
        self.forced
    }
}
