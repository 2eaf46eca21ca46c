//! Sample calls of dequantizing.

use super::Dequantize;
use crate::DType::F32;
use crate::sample::{Rig, Sample};
use crate::{Format, Result};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::exact("dequantize, block FP8", |rig| {
        matrix(rig, Format::FP8_TOKEN, [136, 256])?;
        matrix(rig, Format::FP8_CHANNEL, [136, 250])
    }),
    Sample::exact("dequantize, MXFP8 and NVFP4", |rig| {
        matrix(rig, Format::MXFP8, [136, 256])?;
        matrix(rig, Format::NVFP4, [136, 256])
    }),
    Sample::exact("dequantize, INT4", |rig| matrix(rig, "int4_g64_zp".parse()?, [136, 250])),
    Sample::compiled("dequantize, a scale for each value", |rig| {
        matrix(rig, Format::new(Format::FP8_TOKEN.element(), F32, [1, 1])?, [136, 250])
    }),
];

fn matrix(rig: &mut Rig, format: Format, shape: [usize; 2]) -> Result<()> {
    let quantized = rig.quantized(format, &[], shape)?;
    rig.run_as(&Dequantize::new(quantized.operand()), F32)
}
