//! Helpers for tests that run unchanged on the CPU, on the simulator and on a GPU.
//!
//! The tests are in `tests/suite/`. They build into one binary that needs only NVRTC and, for the
//! GPU, a driver:
//!
//! ```sh
//! cargo test -p ferrogemm-suite -- ::sim      # or ::cpu, ::gpu, or a test's name
//! cargo test -p ferrogemm-suite --no-run      # prints the binary's path
//! ```
//!
//! GPU tests are listed as ignored without a GPU, unless `FERROGEMM_REQUIRE_GPU=1` makes them fail.

mod array;
mod case;
mod coded;
mod harness;
pub mod oracle;
mod placed;
mod plans;
mod target;

pub use array::{Array, Data, Factor, Scaling};
pub use case::{Addend, Case, Inputs, PlacedFactor, PlacedInputs};
pub use coded::{Coded, Format, PlacedCoded};
pub use fastrand::Rng;
pub use harness::{Test, main};
pub use placed::{Layout, Placed};
pub use plans::{forcing, tiled_plans};
pub use target::{Kind, Target};

/// The Rust snippets of the docs, as doctests.
#[cfg(doctest)]
mod docs {
    #[doc = include_str!("../../../docs/rust.md")]
    struct Rust;

    #[doc = include_str!("../../../docs/internals/simulator.md")]
    struct Simulator;
}
