//! The suite's data, oracles and devices.
//!
//! They are a crate of their own so that debug builds can optimize them but not the tests, which
//! would take minutes. A generic function is compiled with its caller, so loops go behind `dyn`.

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
