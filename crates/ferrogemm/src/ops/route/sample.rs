//! Sample calls of routing.

use super::Route;
use super::gpu::RouteKernel;
use crate::DType::{F32, I32};
use crate::Result;
use crate::sample::{Rig, Sample};

pub(crate) const SAMPLES: &[Sample] = &[
    Sample::within(1e-6, "route", softmax),
    Sample::compiled("route, many experts", many_experts),
];

fn softmax(rig: &mut Rig) -> Result<()> {
    let logits = rig.reals(F32, &[9, 64])?;
    rig.run(&Route::softmax(logits.view()).top_k(4)).map(drop)
}

fn many_experts(rig: &mut Rig) -> Result<()> {
    rig.load([(true, None), (false, Some(F32))].into_iter().flat_map(|(is_softmax, bias)| {
        [8, 32].map(|experts_per_lane| RouteKernel {
            input: F32,
            bias,
            id: I32,
            is_softmax,
            experts_per_lane,
        })
    }))
}
