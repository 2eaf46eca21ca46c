//! Sample calls of a mixture-of-experts layer.

use super::Moe;
use super::kernel::StepKernel;
use super::steps::MoeStep;
use crate::DType::{self, BF16, E4M3, F32, I32, I64};
use crate::sample::{Rig, Sample};
use crate::{Format, Result};

pub(crate) const SAMPLES: &[Sample] = &[
    // The GPU's exponential is approximate, which can move an activation by one step of E4M3.
    Sample::within(0.03, "moe", |rig| in_chain(rig, "fused", 9)),
    Sample::within(0.03, "moe, gathering", |rig| in_chain(rig, "gathering", 9)),
    Sample::within(0.03, "moe, few tokens", |rig| in_chain(rig, "short", 2)),
    Sample::compiled("moe, every step", every_step),
];

/// A path that lacks the chain takes the nearest, so between them the paths check all.
fn in_chain(rig: &mut Rig, chain: &'static str, tokens: usize) -> Result<()> {
    rig.force(chain);
    let layer = MoeLayer { local: 3, total: 3, top_k: 2, hidden: 256, intermediate: 128 };
    layer.call_with_ids(rig, tokens, I32)
}

/// One device's share of a block-FP8 layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MoeLayer {
    /// Experts on this device.
    pub local: usize,
    /// Experts on all devices.
    pub total: usize,
    /// Experts for each token.
    pub top_k: usize,
    /// The width of a token.
    pub hidden: usize,
    /// The width inside an expert.
    pub intermediate: usize,
}

impl MoeLayer {
    /// Calls that need all of the layer's kernels for this many BF16 tokens.
    pub fn call(self, rig: &mut Rig, tokens: usize) -> Result<()> {
        [I32, I64].into_iter().try_for_each(|id| self.call_with_ids(rig, tokens, id))
    }

    fn call_with_ids(self, rig: &mut Rig, tokens: usize, id: DType) -> Result<()> {
        let Self { local, total, top_k, hidden, intermediate } = self;
        let x = rig.reals(BF16, &[tokens, hidden])?;
        let ids = rig.drawn(id, &[tokens, top_k], &[-1.0, 0.0, 1.0, 2.0])?;
        let weights = rig.powers_of_two(F32, &[tokens, top_k])?;
        let gate_up = rig.quantized(Format::FP8_BLOCK, &[local], [2 * intermediate, hidden])?;
        let down = rig.quantized(Format::FP8_BLOCK, &[local], [hidden, intermediate])?;
        let layer =
            Moe::new(x.view(), ids.view(), weights.view(), gate_up.operand(), down.operand());
        rig.run(&layer.total_experts(total)).map(drop)
    }
}

fn every_step(rig: &mut Rig) -> Result<()> {
    let steps = [
        (MoeStep::Sort, Some(I64), None, None),
        (MoeStep::SortAndGather, Some(I64), Some(BF16), None),
        (MoeStep::Gather, None, Some(BF16), None),
        (MoeStep::Gather, None, Some(F32), None),
        (MoeStep::Gather, None, Some(E4M3), None),
        (MoeStep::Activate, None, Some(BF16), None),
        (MoeStep::Activate, None, Some(F32), None),
        (MoeStep::Combine, None, Some(F32), Some(BF16)),
        (MoeStep::Combine, None, Some(BF16), Some(F32)),
        (MoeStep::Combine, Some(I64), Some(F32), Some(BF16)),
    ];
    rig.load(steps.into_iter().flat_map(|(step, id, input, output)| {
        [true, false].map(|has_vectors| StepKernel {
            step,
            id,
            input,
            output,
            has_vectors,
            clamps: true,
        })
    }))
}
