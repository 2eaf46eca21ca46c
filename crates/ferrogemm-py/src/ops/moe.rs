//! `ferrogemm.moe`.

use ferrogemm::Moe;
use ferrogemm::internals::{MoeBuffers, MoeStep};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Names, Object};
use crate::error::Result;
use crate::options::{Given, choice, count, flag, scalar};

const STEPS: &[(&str, MoeStep)] = &[
    ("sort", MoeStep::Sort),
    ("gather", MoeStep::Gather),
    ("sort and gather", MoeStep::SortAndGather),
    ("activate", MoeStep::Activate),
    ("combine", MoeStep::Combine),
];

/// Runs a block-FP8 mixture-of-experts layer with SwiGLU, and returns its result, [T, H].
///
/// `tokens` is [T, H]: floats, or a pair of E4M3 values and scales. `ids` and `weights` are
/// [T, top_k]. `gate_up` [E, 2 I, H] and `down` [E, H, I] are pairs, and belong to the experts with
/// ids from `first_expert` on; any other id adds nothing. `total_experts`, on all devices together,
/// only steers the planner. `up_first` exchanges the halves of `gate_up`, and `clamp` caps the gate
/// and the up's magnitude. Without `out` or `out_dtype` the result has the type of `tokens`, or BF16
/// for FP8.
#[pyfunction]
#[pyo3(signature = (
    tokens, ids, weights, gate_up, down, *, first_expert=None, total_experts=None, up_first=None,
    clamp=None, out=None, out_dtype=None, settings=None
))]
#[pyo3(text_signature = "(tokens, ids, weights, gate_up, down, *, first_expert=0, \
    total_experts=None, up_first=False, clamp=None, out=None, out_dtype=None, settings=None)")]
pub fn moe<'py>(
    tokens: &Object<'py>,
    ids: &Object<'py>,
    weights: &Object<'py>,
    gate_up: &Object<'py>,
    down: &Object<'py>,
    first_expert: Option<&Object<'py>>,
    total_experts: Option<&Object<'py>>,
    up_first: Option<&Object<'py>>,
    clamp: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(tokens.py(), settings, Gradients::Refuse, |call| {
        let moe = read_layer(call, [tokens, ids, weights, gate_up, down])?
            .given(count("total_experts", total_experts)?, Moe::total_experts)
            .given(count("first_expert", first_expert)?, Moe::first_expert)
            .given(flag("up_first", up_first)?, Moe::up_first)
            .given(scalar("clamp", clamp, "a float or None")?, Moe::clamp);
        call.run(&moe, ["out"], out, out_dtype)
    })
}

fn read_layer<'a, 'py>(
    call: &'a Call<'py>,
    [tokens, ids, weights, gate_up, down]: [&'a Object<'py>; 5],
) -> Result<Moe<'a>> {
    Ok(Moe::new(
        call.operand(Names { values: "tokens", scales: "tokens' scales" }, tokens)?,
        call.tensor("ids", ids)?,
        call.tensor("weights", weights)?,
        call.operand(Names { values: "gate_up", scales: "gate_up's scales" }, gate_up)?,
        call.operand(Names { values: "down", scales: "down's scales" }, down)?,
    ))
}

/// For benchmarks: one of the steps around the layer's products, on the caller's buffers.
#[pyfunction]
pub fn moe_step<'py>(
    step: &Object<'py>,
    layer: [Object<'py>; 5],
    buffers: [Object<'py>; 8],
    alignment: usize,
    out: &Object<'py>,
) -> Result<()> {
    Call::with(out.py(), None, Gradients::Ignore, |call| {
        let (step, moe) = (choice("step", step, STEPS)?, read_layer(call, layer.each_ref())?);
        let [a, b, c, d, e, f, g, h] =
            buffers.each_ref().map(|buffer| call.writable("buffers", buffer));
        let views = MoeBuffers { alignment, tensors: [a?, b?, c?, d?, e?, f?, g?, h?] };
        let out_view = call.writable("out", out)?;
        call.on_stream(|stream| moe.run_step(stream, step, views, out_view))?;
        call.mark_written(buffers.iter().chain([out]))
    })
}
