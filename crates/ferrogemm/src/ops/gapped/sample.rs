//! A sample call of the product with gaps.

use super::GappedGemm;
use crate::DType::{BF16, F32};
use crate::sample::Sample;

pub(crate) const SAMPLES: &[Sample] = &[Sample::exact("gapped gemm", |rig| {
    let (a, b) = (rig.integers(BF16, &[40, 72])?, rig.integers(BF16, &[3 * 112, 72])?);
    rig.run_as(&GappedGemm::new(a.view(), b.view().t(), [56, 8, 56]), F32)
})];
