//! Sample calls of attention.

use super::kernel::{AttentionKernel, AttentionTiling};
use super::{Attention, Causal};
use crate::DType::{self, F16};
use crate::Result;
use crate::device::KernelPath;
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[Sample::within(2e-3, "attention", causal_gqa)];

/// What a model fixes of its attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionLayer {
    /// Values in each head.
    pub head_size: usize,
    /// BF16 or FP16.
    pub float: DType,
}

impl AttentionLayer {
    /// Whether [`Attention`] takes heads of this size.
    pub fn takes(head_size: usize) -> bool {
        AttentionTiling::all(true, head_size as u32).next().is_some()
    }

    /// Asks for all of the layer's kernels. Batches, heads and lengths only choose among the tilings.
    pub fn call(self, rig: &mut Rig) -> Result<()> {
        let Some((spec, path)) = rig.gpu() else { return Ok(()) };
        let tilings = AttentionTiling::all(path != KernelPath::Hopper, self.head_size as u32)
            .filter(|tiling| tiling.suits(spec.shared_bytes_per_block));
        rig.load(tilings.map(|tiling| AttentionKernel {
            tiling,
            element: self.float,
            negates: false,
        }))
    }
}

fn causal_gqa(rig: &mut Rig) -> Result<()> {
    let (query, keys) = (rig.reals(F16, &[1, 2, 150, 64])?, [1, 1, 210, 64]);
    let (key, value) = (rig.reals(F16, &keys)?, rig.reals(F16, &keys)?);
    let attention = Attention::new(query.view(), key.view(), value.view());
    rig.run::<1>(&attention.causal(Causal::BottomRight)).map(drop)
}
