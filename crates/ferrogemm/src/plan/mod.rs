//! From a problem and a device to kernels and launches. Pure, so any GPU can be planned for anywhere.

pub(crate) mod attention;
pub(crate) mod cast;
pub(crate) mod decode;
pub(crate) mod dequantize;
pub(crate) mod device;
pub(crate) mod gemm;
pub(crate) mod indexer;
pub(crate) mod k_group_table;
pub(crate) mod label_runs;
mod limits;
pub(crate) mod microscale;
pub(crate) mod moe;
pub(crate) mod pack_scales;
pub(crate) mod path;
pub(crate) mod plain_map;
pub(crate) mod prenorm;
pub(crate) mod quantize;
pub(crate) mod repack;
pub(crate) mod route;
pub(crate) mod scale_view;
pub(crate) mod source;
pub(crate) mod strided;
pub(crate) mod sum;
pub(crate) mod tcgen05;
pub(crate) mod tensor_scale;
pub(crate) mod wgmma;
