//! The operations on host memory.

pub(crate) mod gemm;
mod lines;
pub(crate) mod quantize;
mod threads;
