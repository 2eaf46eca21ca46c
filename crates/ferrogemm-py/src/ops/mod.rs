//! One module for each operation.

pub mod deep_gemm;
pub mod gemm;
pub mod grouped;
pub mod quantize;
mod recipe;
