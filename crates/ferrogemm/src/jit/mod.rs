//! From a kernel's description to machine code.

mod kernel;
mod parameters;

pub use kernel::{Artifact, BuildOptions, HEADERS, KernelSpec, entry_point};
pub use parameters::KernelField;
pub(crate) use parameters::kernel_struct;
