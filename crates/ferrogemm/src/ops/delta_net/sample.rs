//! Sample calls of the gated delta net.

use super::{DeltaGates, GatedDeltaNet, gpu};
use crate::DType::{self, BF16, F16, F32};
use crate::Result;
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::within(1e-2, "delta net, decoding", |rig| ragged(rig, BF16, [4, 128], &[0, 1, 4, 4])),
    Sample::within(2e-2, "delta net, prefill", |rig| ragged(rig, BF16, [2, 128], &[0, 3, 3, 77])),
    Sample::within(2e-2, "delta net, short prompts", |rig| {
        rig.use_few_multiprocessors();
        ragged(rig, BF16, [1, 128], &[0, 30, 35])
    }),
    Sample::within(2e-2, "delta net, one prompt", |rig| ragged(rig, BF16, [1, 128], &[0, 450])),
    Sample::within(2e-2, "delta net, cut prompt", |rig| cut(rig, BF16, 128)),
    Sample::compiled("delta net, heads of 64", |rig| {
        DeltaNetLayer { size: 64, float: F16 }.call(rig)
    }),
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
        let sms = rig.gpu().map_or(1, |(device, _)| device.sm_count as usize);
        ragged(rig, self.float, [1, self.size], &[0, 1])?;
        ragged(rig, self.float, [1, self.size], &[0, 450])?;
        ragged(rig, self.float, [sms, self.size], &[0, 30, 35])?;
        cut(rig, self.float, self.size)
    }
}

fn cut(rig: &mut Rig, dtype: DType, size: usize) -> Result<()> {
    rig.force("cut");
    ragged(rig, dtype, [1, size], &[0, 260])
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
