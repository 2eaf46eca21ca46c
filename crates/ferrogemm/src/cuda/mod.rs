//! Everything that talks to a GPU.

pub(crate) mod api;
pub(crate) mod buffer;
pub(crate) mod driver;
mod functions;
pub(crate) mod gpu;
pub(crate) mod queue;
pub(crate) mod scratch;
pub(crate) mod tensor_map;
