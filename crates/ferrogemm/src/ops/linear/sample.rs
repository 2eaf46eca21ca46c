//! Sample calls of a linear layer.

use super::Linear;
use crate::DType::{self, BF16, F32};
use crate::ops::gemm::MOST_QUANTIZED_TOKENS;
use crate::sample::{Rig, Sample};
use crate::{Format, Result};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::exact("linear, MXFP8", microscaled),
    // Scales that are no powers of two round, and tensor cores then sum in their own way.
    Sample::within(1e-3, "linear, FP8, few tokens", |rig| block_fp8(rig, [5, 136, 1296], F32)),
];

/// The calls whose kernels a layer of block-FP8 weights needs beyond those of a product and a quantizer.
pub fn call_with_few_tokens(rig: &mut Rig, shape @ [m, ..]: [usize; 3]) -> Result<()> {
    if m <= MOST_QUANTIZED_TOKENS { block_fp8(rig, shape, BF16) } else { Ok(()) }
}

fn block_fp8(rig: &mut Rig, [m, n, k]: [usize; 3], output: DType) -> Result<()> {
    let (x, weight) = (rig.reals(BF16, &[m, k])?, rig.quantized(Format::FP8_BLOCK, &[], [n, k])?);
    rig.run_as(&Linear::new(x.view(), weight.operand()), output)
}

/// Large enough for Hopper to dequantize both operands first.
fn microscaled(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (515, 520, 112);
    let (x, weight) = (rig.integers(BF16, &[m, k])?, rig.quantized(Format::MXFP8, &[], [n, k])?);
    rig.run_as(&Linear::new(x.view(), weight.operand()), F32)
}
