//! Everything that talks to a GPU.

mod allocation;
mod api;
pub(crate) mod buffer;
mod context;
pub(crate) mod copy;
#[cfg(feature = "cudarc")]
mod cudarc;
pub(crate) mod driver;
pub(crate) mod event;
mod functions;
pub(crate) mod gpu;
pub(crate) mod graph;
mod green;
mod notice;
pub(crate) mod queue;
pub(crate) mod recorder;
pub(crate) mod scratch;
mod staging;
pub(crate) mod stream;
mod submit;
mod sys;
pub(crate) mod tensor_map;
pub(crate) mod timer;
