//! From a kernel's description to machine code.

mod cache;
mod compile;
mod deadline;
mod entry;
mod environment;
mod kernel;
mod nvcc;
mod nvrtc;
mod parameters;
mod report;
mod search;
#[cfg(test)]
pub(crate) mod tests;

pub use cache::{CachedKernel, DiskCache, set_cache_folder};
pub(crate) use compile::start_compiler;
pub use compile::{compile, compile_count, is_cached, wanted_nvcc};
pub(crate) use deadline::guard_exit;
pub use kernel::{Artifact, BuildOptions, HEADERS, KernelSpec, entry_point};
pub use nvcc::Nvcc;
pub use nvrtc::Nvrtc;
pub use parameters::KernelField;
pub(crate) use parameters::kernel_struct;
pub use report::Report;
pub use search::{add_nvrtc_folders, nvrtc};
