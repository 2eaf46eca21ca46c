//! Sample calls of routing.

use super::gpu::RouteKernel;
use super::{MAX_EXPERTS, Route, Scores};
use crate::DType::{self, F32, I32, I64};
use crate::Result;
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::within(1e-6, "route", softmax),
    Sample::within(1e-6, "route, grouped softmax", grouped_softmax),
    Sample::within(1e-6, "route, sigmoid after top k", sigmoid_after_top_k),
    Sample::within(1e-6, "route, root of softplus", sqrt_softplus),
    Sample::within(1e-6, "route, chosen experts", chosen_experts),
    Sample::compiled("route, many experts", many_experts),
];

/// Names one of the constructors of [`Route`].
#[allow(missing_docs)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteScores {
    Softmax,
    Sigmoid,
    SigmoidAfterTopK,
    SqrtSoftplus,
}

/// What a model fixes of its routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteLayer {
    /// Experts on all devices.
    pub experts: usize,
    /// The function of the logits.
    pub scores: RouteScores,
    /// The model's 16-bit type.
    pub float: DType,
    /// As for [`Route::bias`].
    pub has_bias: bool,
    /// The arguments of [`Route::groups`].
    pub groups: [usize; 2],
    /// As for [`Route::group_top_k`].
    pub group_top_k: Option<usize>,
    /// As for [`Route::chosen`].
    pub is_chosen: bool,
}

impl RouteLayer {
    /// The most experts that [`Route`] takes.
    pub const MOST_EXPERTS: usize = MAX_EXPERTS;

    /// Calls that need all of the layer's kernels, which serve any number of tokens and any `top_k`.
    /// Logits and the bias are in FP32 or the model's type, and chosen experts in either type of id.
    pub fn call(self, rig: &mut Rig) -> Result<()> {
        let Self { experts, float, groups: [groups, kept_groups], group_top_k, .. } = self;
        let new = match self.scores {
            RouteScores::Softmax => Route::softmax,
            RouteScores::Sigmoid => Route::sigmoid,
            RouteScores::SigmoidAfterTopK => Route::sigmoid_after_top_k,
            RouteScores::SqrtSoftplus => Route::sqrt_softplus,
        };
        let logits = [rig.reals(F32, &[1, experts])?, rig.reals(float, &[1, experts])?];
        let biases = [rig.reals(F32, &[experts])?, rig.reals(float, &[experts])?];
        let ids = [rig.integers(I32, &[1, 1])?, rig.integers(I64, &[1, 1])?];
        for logits in &logits {
            for (bias, chosen) in biases.iter().zip(&ids) {
                let bias = self.has_bias.then(|| bias.view());
                let chosen = self.is_chosen.then(|| chosen.view());
                let plain = new(logits.view()).top_k(1);
                rig.run(&Route { bias, groups, kept_groups, group_top_k, chosen, ..plain })?;
            }
        }
        Ok(())
    }
}

fn softmax(rig: &mut Rig) -> Result<()> {
    let logits = rig.reals(F32, &[9, 64])?;
    rig.run(&Route::softmax(logits.view()).top_k(4)).map(drop)
}

fn grouped_softmax(rig: &mut Rig) -> Result<()> {
    let logits = rig.reals(F32, &[9, 40])?;
    rig.run(&Route::softmax(logits.view()).groups(8, 3).renormalize(false).top_k(6)).map(drop)
}

fn sigmoid_after_top_k(rig: &mut Rig) -> Result<()> {
    let logits = rig.drawn(F32, &[9, 16], &[-1.0, 0.5, 1.0, 2.0, 20.0, 30.0])?;
    rig.run(&Route::sigmoid_after_top_k(logits.view()).renormalize(false).top_k(3)).map(drop)
}

fn sqrt_softplus(rig: &mut Rig) -> Result<()> {
    let (logits, bias) = (rig.reals(F32, &[9, 40])?, rig.powers_of_two(F32, &[40])?);
    rig.run(&Route::sqrt_softplus(logits.view()).bias(bias.view()).groups(4, 2).top_k(6)).map(drop)
}

fn chosen_experts(rig: &mut Rig) -> Result<()> {
    let (logits, chosen) =
        (rig.reals(F32, &[2, 40])?, rig.indices(&[2, 3], &[39, 0, 7, -1, 5, 40])?);
    rig.run(&Route::softmax(logits.view()).chosen(chosen.view()).top_k(3)).map(drop)
}

fn many_experts(rig: &mut Rig) -> Result<()> {
    let rules = [
        (Scores::Softmax, None, 0),
        (Scores::Softmax, Some(F32), 1),
        (Scores::Sigmoid, Some(F32), 2),
        (Scores::SqrtSoftplus, Some(F32), 0),
    ];
    rig.load(rules.map(|(scores, bias, group_top_k)| RouteKernel {
        input: F32,
        bias,
        chosen: None,
        id: I32,
        scores,
        compares_logits: bias.is_none(),
        group_top_k,
        experts_per_lane: 32,
    }))
}
