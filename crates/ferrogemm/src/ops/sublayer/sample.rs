//! Sample calls of a sublayer.

use super::Sublayer;
use crate::DType::BF16;
use crate::sample::{Rig, Sample};
use crate::{Format, Result};

const HIDDEN: usize = 256;
const INTERMEDIATE: usize = 128;

pub(crate) const SAMPLES: &[Sample] = &[
    // A rounding of the norm or of the exponential can move a value by one step of E4M3.
    Sample::within(0.03, "sublayer, fused", |rig| mlp(rig, "fused", 9)),
    Sample::within(0.03, "sublayer, unfused", |rig| mlp(rig, "unfused", 9)),
];

fn mlp(rig: &mut Rig, chain: &'static str, tokens: usize) -> Result<()> {
    rig.force(chain);
    let (x, residual) = (rig.reals(BF16, &[tokens, HIDDEN])?, rig.reals(BF16, &[tokens, HIDDEN])?);
    let weight = rig.reals(BF16, &[HIDDEN])?;
    let gate_up = rig.quantized(Format::FP8_BLOCK, &[], [2 * INTERMEDIATE, HIDDEN])?;
    let down = rig.quantized(Format::FP8_BLOCK, &[], [HIDDEN, INTERMEDIATE])?;
    let mlp = Sublayer::mlp(x.view(), gate_up.operand(), down.operand());
    rig.run(&mlp.added_and_normalized(residual.view(), weight.view(), 1e-6)).map(drop)
}
