//! Binds plans to addresses and enqueues their kernels.

pub(crate) mod attention;
pub(crate) mod cast;
pub(crate) mod gemm;
pub(crate) mod grouped;
pub(crate) mod indexer;
pub(crate) mod k_grouped;
pub(crate) mod linear;
pub(crate) mod microscaled;
pub(crate) mod mixed;
pub(crate) mod moe;
pub(crate) mod prenorm;
pub(crate) mod repack;
mod restate;
pub(crate) mod tensor_scale;
pub(crate) mod tma;
