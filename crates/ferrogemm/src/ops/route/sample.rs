//! Sample calls of routing.

use super::gpu::RouteKernel;
use super::{Route, Scores};
use crate::DType::{F32, I32};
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
