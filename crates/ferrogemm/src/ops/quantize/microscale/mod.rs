//! Quantizing to the MX formats and NVFP4, whose scales have one byte.

pub(super) mod cpu;
pub(super) mod gpu;
