//! Sample calls of gated activations.

use super::{Activate, Activation};
use crate::DType::{self, BF16, F16, F32};
use crate::sample::{Rig, Sample};
use crate::{Format, Result};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::within(1e-2, "activate, swiglu", |rig| call(rig, BF16, 1040, Activation::SwiGlu, None)),
    // The exponential's last bits can move a value by one step of E4M3.
    Sample::within(0.03, "activate, to fp8", |rig| {
        call(rig, F16, 256, Activation::GeGluTanh, Some(Format::FP8_TOKEN))
    }),
    Sample::within(0.03, "activate, ragged to mxfp8", |rig| {
        call(rig, F32, 77, Activation::SwiGluOai, Some(Format::MXFP8))
    }),
];

fn call(
    rig: &mut Rig,
    dtype: DType,
    cols: usize,
    activation: Activation,
    format: Option<Format>,
) -> Result<()> {
    let (gate, up) = (rig.reals(dtype, &[3, cols])?, rig.reals(dtype, &[3, cols])?);
    let activate = Activate::new(gate.view(), up.view(), activation);
    match format {
        Some(format) => rig.run(&activate.clamp(3.0).quantized(format)).map(drop),
        None => rig.run(&activate).map(drop),
    }
}
