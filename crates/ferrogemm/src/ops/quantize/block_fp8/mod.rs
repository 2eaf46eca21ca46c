//! Quantizing to E4M3 with FP32 scales.

pub(super) mod cpu;
pub(super) mod gpu;
