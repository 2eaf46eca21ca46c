//! Everything that talks to a GPU.

mod api;
pub(crate) mod buffer;
mod context;
#[cfg(feature = "cudarc")]
mod cudarc;
pub(crate) mod driver;
mod functions;
pub(crate) mod gpu;
pub(crate) mod graph;
mod green;
mod notice;
pub(crate) mod queue;
pub(crate) mod recorder;
pub(crate) mod scratch;
pub(crate) mod stream;
mod sys;
pub(crate) mod tensor_map;
pub(crate) mod timer;
