//! The four kinds of record, as flashinfer-bench 0.1.2 reads them. Unknown fields are ignored.

mod definition;
mod solution;
mod trace;
mod workload;

pub use definition::{DType, Definition, Tensor};
pub use solution::{Solution, Source, Spec, stays_inside};
pub use trace::{Correctness, Environment, Evaluation, Performance, Status, Trace};
pub use workload::{Input, Workload};
