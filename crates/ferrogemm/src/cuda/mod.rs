//! Everything that talks to a GPU.

pub(crate) mod driver;
pub(crate) mod gpu;
pub(crate) mod queue;
pub(crate) mod scratch;
pub(crate) mod tensor_map;
