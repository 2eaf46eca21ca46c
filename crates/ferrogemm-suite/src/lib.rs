//! Tests that run unchanged on the CPU, on the simulator and on a GPU.
//!
//! They are in `tests/suite/`, and build into one binary that needs only NVRTC and, for the
//! GPU, a driver:
//!
//! ```sh
//! cargo test -p ferrogemm-suite -- ::sim      # or ::cpu, ::gpu, or a test's name
//! cargo test -p ferrogemm-suite --no-run      # prints the binary's path
//! ```
//!
//! GPU tests are listed as ignored without a GPU, unless `FERROGEMM_REQUIRE_GPU=1` makes them fail.

pub use ferrogemm_testbed::*;

/// The Rust snippets of the docs, as doctests.
#[cfg(doctest)]
mod docs {
    #[doc = include_str!("../../../docs/rust.md")]
    struct Rust;

    #[doc = include_str!("../../../docs/internals/simulator.md")]
    struct Simulator;
}
