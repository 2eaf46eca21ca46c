//! One module per operation. Each checks its views once, for every back end.

pub(crate) mod attention;
pub(crate) mod check;
pub(crate) mod dequantize;
pub(crate) mod einsum;
pub(crate) mod gapped;
pub(crate) mod gemm;
pub(crate) mod grouped;
pub(crate) mod indexer;
pub(crate) mod k_grouped;
pub(crate) mod linear;
pub(crate) mod matrices;
pub(crate) mod microscale;
pub(crate) mod moe;
pub(crate) mod operand;
pub(crate) mod pack_scales;
pub(crate) mod prenorm;
pub(crate) mod quantize;
pub(crate) mod route;
pub(crate) mod scales;
pub(crate) mod sum;
