//! Sample calls of the gated delta net.

use super::{DeltaGates, GatedDeltaNet, gpu};
use crate::DType::{self, BF16, F16, F32};
use crate::Result;
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::within(1e-2, "delta net, decoding", |rig| ragged(rig, BF16, [4, 128], &[0, 1, 4, 4])),
    Sample::within(1e-4, "delta net, FP32", |rig| ragged(rig, F32, [2, 64], &[0, 19, 20])),
    Sample::within(2e-2, "delta net, prefill", |rig| ragged(rig, BF16, [2, 128], &[0, 3, 3, 77])),
    Sample::within(5e-3, "delta net, cut prefill", |rig| cut(rig, F16, 64)),
    Sample::compiled("delta net, cut prefill at 128", |rig| cut(rig, BF16, 128)),
];

/// A model's gated delta net, with any number of heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNetLayer {
    /// That of keys and of values.
    pub size: usize,
    /// The model's type.
    pub float: DType,
}

impl DeltaNetLayer {
    /// Whether a GPU has kernels for keys and values of these sizes.
    pub fn takes(sizes: [usize; 2]) -> bool {
        gpu::HEAD_SIZES.iter().any(|&size| sizes == [size; 2])
    }

    /// Calls that need all of its kernels.
    pub fn call(self, rig: &mut Rig) -> Result<()> {
        ragged(rig, self.float, [1, self.size], &[0, 1])?;
        cut(rig, self.float, self.size)
    }
}

fn cut(rig: &mut Rig, dtype: DType, size: usize) -> Result<()> {
    ragged(rig, dtype, [1, size], &[0, 900])
}

/// One key head serves all `heads`.
fn ragged(rig: &mut Rig, dtype: DType, [heads, size]: [usize; 2], offsets: &[i32]) -> Result<()> {
    let tokens = offsets[offsets.len() - 1] as usize;
    let offsets = rig.indices(&[offsets.len()], offsets)?;
    let (query, key) =
        (rig.reals(dtype, &[tokens, 1, size])?, rig.reals(dtype, &[tokens, 1, size])?);
    let value = rig.reals(dtype, &[tokens, heads, size])?;
    let (a, b) = (rig.reals(dtype, &[tokens, heads])?, rig.reals(dtype, &[tokens, heads])?);
    let (a_log, dt_bias) =
        (rig.drawn(F32, &[heads], &[-5.0, -4.0])?, rig.powers_of_two(F32, &[heads])?);
    let gates =
        DeltaGates::Raw { a: a.view(), b: b.view(), a_log: a_log.view(), dt_bias: dt_bias.view() };
    let net = GatedDeltaNet::new(query.view(), key.view(), value.view(), gates);
    rig.run(&net.offsets(offsets.view()).normalize(true).scale(1.0).updating()).map(drop)
}
