//! The operations on host memory.

pub(crate) mod gemm;
pub(crate) mod grouped;
mod lines;
pub(crate) mod quantize;
mod threads;
