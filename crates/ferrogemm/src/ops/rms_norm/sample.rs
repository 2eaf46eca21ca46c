//! Sample calls of RMSNorm.

use super::RmsNorm;
use crate::DType::{self, BF16, F16, F32};
use crate::sample::{Rig, Sample};
use crate::{Format, Result};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::within(1e-2, "rms_norm, heads", |rig| plain(rig, [BF16, BF16], &[3, 7, 128])),
    Sample::within(1e-5, "rms_norm, ragged", |rig| plain(rig, [F32, BF16], &[3, 1001])),
    Sample::within(1e-2, "rms_norm, residual", |rig| residual(rig, [BF16, BF16], &[2, 5120])),
    Sample::within(1e-3, "rms_norm, long rows", |rig| residual(rig, [F16, F32], &[2, 16391])),
    // A rounding of the norm can move a value by one step of E4M3.
    Sample::within(0.03, "rms_norm, to mxfp8", |rig| quantized(rig, Format::MXFP8)),
];

/// A model's norms of one width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NormLayer {
    /// The values of a row.
    pub width: usize,
    /// The model's type. Some keep their hidden states, or these weights, in FP32.
    pub float: DType,
}

impl NormLayer {
    /// Calls that need all of its kernels.
    pub fn call(self, rig: &mut Rig) -> Result<()> {
        let (Self { float, .. }, shape) = (self, [2, self.width]);
        let types = [[float, float], [F32, float], [float, F32]];
        types.into_iter().try_for_each(|types| plain(rig, types, &shape))?;
        residual(rig, [float, float], &shape)
    }
}

fn plain(rig: &mut Rig, [input, weight]: [DType; 2], shape: &[usize]) -> Result<()> {
    let (x, weight) = (rig.reals(input, shape)?, rig.reals(weight, &shape[shape.len() - 1..])?);
    rig.run(&RmsNorm::new(x.view(), weight.view(), 1e-6)).map(drop)
}

fn residual(rig: &mut Rig, [input, weight]: [DType; 2], shape: &[usize; 2]) -> Result<()> {
    let (x, residual) = (rig.reals(input, shape)?, rig.reals(input, shape)?);
    let weight = rig.reals(weight, &shape[1..])?;
    let norm = RmsNorm::new(x.view(), weight.view(), 1e-6).offset(1.0);
    rig.run(&norm.with_residual(residual.view())).map(drop)
}

fn quantized(rig: &mut Rig, format: Format) -> Result<()> {
    let (x, weight) = (rig.reals(BF16, &[3, 1000])?, rig.reals(BF16, &[1000])?);
    rig.run(&RmsNorm::new(x.view(), weight.view(), 1e-6).quantized(format)).map(drop)
}
