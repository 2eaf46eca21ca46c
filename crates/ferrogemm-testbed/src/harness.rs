//! Turns each test into one named trial for each kind of device.

use std::env;
use std::sync::{PoisonError, RwLock};

use ferrogemm::Gpu;
use libtest_mimic::{Arguments, Trial};

use crate::{Kind, Target};

/// A test, and where it runs.
pub struct Test {
    pub name: String,
    pub body: fn(&Target),
    pub kinds: &'static [Kind],
    /// Whether it needs the GPU to itself, as graph capture does.
    pub alone: bool,
}

/// Lists functions of this module as tests: `tests![Kind::ALL => first, second]`.
#[macro_export]
macro_rules! tests {
    ($($kinds:expr => $($body:ident),+);+ $(;)?) => {
        vec![$($($crate::Test {
            name: format!("{}::{}", module_path!().rsplit("::").next().unwrap(), stringify!($body)),
            body: $body,
            kinds: $kinds,
            alone: false,
        }),+),+]
    };
}

/// Runs the tests that the command line selects, and exits. Call it before starting any thread.
pub fn main(mut tests: Vec<Test>) -> ! {
    static GPU_TURNS: RwLock<()> = RwLock::new(());
    if env::var_os("FERROGEMM_BOUNDED_WAITS").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { env::set_var("FERROGEMM_BOUNDED_WAITS", "1") };
    }
    let requires_gpu = env::var_os("FERROGEMM_REQUIRE_GPU").is_some_and(|flag| flag == "1");
    let skips_gpu = !requires_gpu && Gpu::count() == 0;

    tests.sort_by_key(|test| test.alone);
    let mut trials = Vec::new();
    for Test { name, body, kinds, alone } in tests {
        for &kind in kinds {
            let trial = Trial::test(format!("{name}::{kind}"), move || {
                let _shared = (kind == Kind::Gpu && !alone)
                    .then(|| GPU_TURNS.read().unwrap_or_else(PoisonError::into_inner));
                let _sole =
                    alone.then(|| GPU_TURNS.write().unwrap_or_else(PoisonError::into_inner));
                body(&Target::new(kind, 0));
                Ok(())
            });
            trials.push(trial.with_ignored_flag(kind == Kind::Gpu && skips_gpu));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}
