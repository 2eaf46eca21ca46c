//! Sample calls of the sampler.

use super::Sampler;
use crate::DType::{self, BF16, F16, F32};
use crate::Result;
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::exact("sample, greedy", |rig| greedy(rig, BF16, 4104)),
    Sample::exact("sample, greedy and ragged", |rig| greedy(rig, F16, 1001)),
    Sample::exact("sample, logits", logits),
    Sample::exact("sample, probabilities", probabilities),
];

fn greedy(rig: &mut Rig, dtype: DType, vocabulary: usize) -> Result<()> {
    let logits = rig.reals(dtype, &[2, vocabulary])?;
    rig.run::<1>(&Sampler::logits(logits.view())).map(drop)
}

fn logits(rig: &mut Rig) -> Result<()> {
    let (logits, ks) = (rig.reals(BF16, &[3, 4104])?, rig.indices(&[3], &[0, 40, 300])?);
    let sampler = Sampler::logits(logits.view()).temperature(0.7).top_k_by_row(ks.view());
    rig.run::<2>(&sampler.top_p(0.6)).map(drop)
}

fn probabilities(rig: &mut Rig) -> Result<()> {
    let (weights, ks) = (rig.reals(F32, &[2, 4100])?, rig.indices(&[2], &[0, 40])?);
    let sampler = Sampler::probabilities(weights.view()).top_k_by_row(ks.view());
    rig.run::<2>(&sampler.top_p(0.5).min_p(0.1).joint(true)).map(drop)
}
