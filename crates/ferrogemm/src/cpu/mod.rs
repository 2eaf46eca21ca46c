//! The operations on host memory.

pub(crate) mod attention;
pub(crate) mod decode;
pub(crate) mod gemm;
pub(crate) mod grouped;
pub(crate) mod indexer;
pub(crate) mod k_grouped;
mod lines;
mod matmul;
pub(crate) mod microscale;
pub(crate) mod moe;
pub(crate) mod pack_scales;
pub(crate) mod prenorm;
pub(crate) mod quantize;
pub(crate) mod route;
pub(crate) mod sum;
mod threads;
