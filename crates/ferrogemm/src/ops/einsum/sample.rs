//! A sample call of einsum.

use super::Einsum;
use crate::DType::{BF16, F32};
use crate::sample::Sample;

pub(crate) const SAMPLES: &[Sample] = &[Sample::exact("einsum, summed batch", |rig| {
    let (a, b) = (rig.integers(BF16, &[3, 40, 72])?, rig.integers(BF16, &[3, 56, 72])?);
    rig.run_as(&Einsum::new("bmk,bnk->mn", a.view(), b.view())?, F32)
})];
