//! One module for each operation.

pub mod attention;
pub mod deep_gemm;
pub mod einsum;
pub mod gemm;
pub mod grouped;
pub mod indexer;
pub mod k_grouped;
pub mod linear;
pub mod moe;
pub mod pack_scales;
pub mod projections;
pub mod quantize;
mod recipe;
