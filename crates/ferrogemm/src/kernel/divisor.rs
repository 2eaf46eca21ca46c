//! What `common/divisor.cuh` divides by.

use crate::jit::kernel_struct;

kernel_struct! {
    pub(crate) struct Divisor {
        /// 2^63 / value, rounded up so that products give exact quotients below 2^31.
        reciprocal: u64,
        value: u32,
    }
}

impl From<usize> for Divisor {
    fn from(value: usize) -> Self {
        Self { reciprocal: (1_u64 << 63).div_ceil(value as u64), value: value as u32 }
    }
}
