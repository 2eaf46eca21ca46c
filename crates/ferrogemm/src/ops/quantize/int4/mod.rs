//! Quantizing to INT4, by rounding to nearest.

pub(super) mod cpu;
pub(super) mod gpu;

use crate::{DType, bf16, f16};

/// The least and the largest scale of this type. Both back ends clamp to them before rounding.
fn scale_range(dtype: DType) -> [f32; 2] {
    match dtype {
        DType::F16 => [f16::MIN_POSITIVE_SUBNORMAL, f16::MAX].map(f16::to_f32),
        _ => [bf16::MIN_POSITIVE, bf16::MAX].map(bf16::to_f32),
    }
}
