//! A sample call of a linear layer.

use super::Linear;
use crate::DType::{BF16, F32};
use crate::sample::{Rig, Sample};
use crate::{Format, Result};

pub(crate) const SAMPLES: &[Sample] = &[Sample::exact("linear, MXFP8", microscaled)];

/// Large enough for Hopper to dequantize both operands first.
fn microscaled(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (515, 520, 112);
    let (x, weight) = (rig.integers(BF16, &[m, k])?, rig.quantized(Format::MXFP8, &[], [n, k])?);
    rig.run_as(&Linear::new(x.view(), weight.operand()), F32)
}
