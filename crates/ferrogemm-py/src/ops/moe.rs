//! `ferrogemm.moe` and `ferrogemm.route`.

use ferrogemm::internals::{MoeBuffers, MoeStep};
use ferrogemm::{DType, Moe, Route};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use super::grouped::count;
use crate::call::{Call, Factor, Gradients, Names, Object, scalar};
use crate::error::{Failure, Result};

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
#[allow(clippy::too_many_arguments)]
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
        let (tokens, moe) = read_layer(call, [tokens, ids, weights, gate_up, down], total_experts)?;
        let mut moe = moe
            .first_expert(count("first_expert", first_expert)?.unwrap_or(0))
            .up_first(scalar("up_first", up_first, "a bool")?.unwrap_or(false));
        if let Some(limit) = scalar("clamp", clamp, "a float or None")? {
            moe = moe.clamp(limit);
        }
        let dtype = match tokens.values.dtype() {
            dtype @ (DType::F16 | DType::F32) => dtype,
            _ => DType::BF16,
        };
        let shape = || tokens.values.shape().to_vec();
        call.run_into(out, out_dtype, dtype, shape, |stream, out| moe.run(stream, out))
    })
}

fn read_layer<'a, 'py>(
    call: &'a Call<'py>,
    [tokens, ids, weights, gate_up, down]: [&'a Object<'py>; 5],
    total_experts: Option<&Object<'py>>,
) -> Result<(Factor<'a>, Moe<'a>)> {
    let tokens = call.factor(Names { values: "tokens", scales: "tokens' scales" }, tokens)?;
    let moe = Moe::new(
        tokens,
        call.tensor("ids", ids)?,
        call.tensor("weights", weights)?,
        call.factor(Names { values: "gate_up", scales: "gate_up's scales" }, gate_up)?.into(),
        call.factor(Names { values: "down", scales: "down's scales" }, down)?.into(),
    );
    let total = count("total_experts", total_experts)?;
    Ok((tokens, total.map_or(moe, |total| moe.total_experts(total))))
}

/// For benchmarks: the layer with its first product forced to activate, or not to.
#[pyfunction]
#[pyo3(signature = (fuses, layer, total_experts, out, /))]
pub fn moe_forced<'py>(
    fuses: bool,
    layer: [Object<'py>; 5],
    total_experts: &Object<'py>,
    out: &Object<'py>,
) -> Result<()> {
    Call::with(out.py(), None, Gradients::Ignore, |call| {
        let (_, moe) = read_layer(call, layer.each_ref(), Some(total_experts))?;
        let out = call.output("out", out)?;
        call.run(|stream| moe.fuse_activation(fuses).run(stream, out))
    })
}

/// For benchmarks: one of the steps around the layer's products, on the caller's buffers.
#[pyfunction]
#[pyo3(signature = (step, layer, buffers, alignment, out, /))]
pub fn moe_step<'py>(
    step: PyBackedStr,
    layer: [Object<'py>; 5],
    buffers: [Object<'py>; 8],
    alignment: usize,
    out: &Object<'py>,
) -> Result<()> {
    Call::with(out.py(), None, Gradients::Ignore, |call| {
        let step = match &*step {
            "sort" => MoeStep::Sort,
            "gather" => MoeStep::Gather,
            "sort and gather" => MoeStep::SortAndGather,
            "activate" => MoeStep::Activate,
            "combine" => MoeStep::Combine,
            other => return Err(Failure::invalid("step", "one of the layer's steps", other)),
        };
        let (_, moe) = read_layer(call, layer.each_ref(), None)?;
        let [a, b, c, d, e, f, g, h] =
            buffers.each_ref().map(|buffer| call.writable("buffers", buffer));
        let buffers = MoeBuffers { alignment, tensors: [a?, b?, c?, d?, e?, f?, g?, h?] };
        let out = call.output("out", out)?;
        call.run(|stream| moe.run_step(stream, step, buffers, out))
    })
}

/// The body of `ferrogemm.route`, which names the two results.
#[pyfunction]
#[pyo3(signature = (logits, top_k, scores, bias, groups, kept_groups, renormalize, scale, settings, /))]
#[allow(clippy::too_many_arguments)]
pub fn route<'py>(
    logits: &Object<'py>,
    top_k: &Object<'py>,
    scores: &Object<'py>,
    bias: Option<&Object<'py>>,
    groups: Option<&Object<'py>>,
    kept_groups: Option<&Object<'py>>,
    renormalize: Option<&Object<'py>>,
    scale: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<(Object<'py>, Object<'py>)> {
    Call::with(logits.py(), settings, Gradients::Refuse, |call| {
        let logits = call.tensor("logits", logits)?;
        let mut route = match scores.extract::<PyBackedStr>().as_deref() {
            Ok("softmax") => Route::softmax(logits),
            Ok("sigmoid") => Route::sigmoid(logits),
            _ => {
                return Err(Failure::invalid(
                    "scores",
                    "'softmax' or 'sigmoid'",
                    format!("{scores:?}"),
                ));
            }
        };
        if let Some(bias) = call.optional("bias", bias)? {
            route = route.bias(bias);
        }
        let groups = count("groups", groups)?.unwrap_or(1);
        let route = route
            .groups(groups, count("kept_groups", kept_groups)?.unwrap_or(groups))
            .renormalize(scalar("renormalize", renormalize, "a bool")?.unwrap_or(true))
            .scale(scalar("scale", scale, "a float")?.unwrap_or(1.0));

        let top_k = count("top_k", Some(top_k))?.unwrap_or(0);
        let shape = match *logits.shape() {
            [_, experts] if top_k > experts => {
                return Err(Failure::invalid("top_k", format!("at most {experts}"), top_k));
            }
            [tokens, _] => [tokens, top_k],
            // The library refuses such logits.
            _ => [0, 0],
        };
        let (ids, weights) = (call.empty(&shape, DType::I32)?, call.empty(&shape, DType::F32)?);
        let views = (call.writable("ids", &ids)?, call.writable("weights", &weights)?);
        call.run(|stream| route.run(stream, views.0, views.1))?;
        Ok((ids, weights))
    })
}
