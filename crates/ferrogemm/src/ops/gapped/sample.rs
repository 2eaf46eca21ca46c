//! Sample calls of the product with gaps.

use super::GappedGemm;
use crate::DType::{BF16, F32};
use crate::Result;
use crate::ops::gemm::internals::ProductKind;
use crate::ops::gemm::sample::{arrays, operand};
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[Sample::exact("gapped gemm", |rig| {
    let (a, b) = (rig.integers(BF16, &[40, 72])?, rig.integers(BF16, &[3 * 112, 72])?);
    rig.run_as(&GappedGemm::new(a.view(), b.view().t(), [56, 8, 56]), F32)
})];

/// The projection that gives latent attention its keys and values, with room for the rotary keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GappedLayer {
    /// The formats.
    pub kind: ProductKind,
    /// N and K.
    pub shape: [usize; 2],
    /// As for [`GappedGemm::new`].
    pub head_splits: [usize; 3],
}

impl GappedLayer {
    /// The call for `m` tokens.
    pub fn call(self, rig: &mut Rig, m: usize) -> Result<()> {
        let Self { kind, shape, head_splits } = self;
        let a = arrays(rig, kind.inputs[0], &[], [m, shape[1]])?;
        let b = arrays(rig, kind.inputs[1], &[], shape)?;
        rig.run_as(&GappedGemm::new(operand(&a), operand(&b).t(), head_splits), kind.output())
    }
}
