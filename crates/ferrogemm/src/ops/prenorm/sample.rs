//! Sample calls of the projection before a norm.

use super::PrenormGemm;
use super::plan::PrenormKernel;
use crate::DType::{BF16, F32};
use crate::Result;
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::exact("prenorm gemm", in_pieces),
    Sample::compiled("prenorm gemm, every width", |rig| {
        rig.load([8, 16, 24, 32].map(|cols| PrenormKernel { cols, stages: 8, is_portable: false }))
    }),
];

/// A projection of the residual streams of hyper-connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PrenormLayer {
    /// N and K.
    pub shape: [usize; 2],
}

impl PrenormLayer {
    /// Calls that need all of the layer's kernels. Tokens change none, and splits only spare the sum.
    pub fn call(self, rig: &mut Rig) -> Result<()> {
        let (a, b) = (rig.integers(BF16, &[2, self.shape[1]])?, rig.integers(F32, &self.shape)?);
        rig.run(&PrenormGemm::new(a.view(), b.view().t())).map(drop)
    }
}

fn in_pieces(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (70, 24, 2200);
    let (a, b) = (rig.integers(BF16, &[m, k])?, rig.integers(F32, &[n, k])?);
    rig.run(&PrenormGemm::new(a.view(), b.view().t())).map(drop)
}
