//! The samples of the operations that sum run this kernel too.

use super::gpu::SumKernel;
use crate::DType::{BF16, F16, F32};
use crate::sample::Sample;

pub(crate) const SAMPLES: &[Sample] = &[Sample::compiled("sum", |rig| {
    rig.load([(F32, None), (BF16, Some(F16))].map(|(output, addend)| SumKernel { output, addend }))
})];
