//! `ferrogemm.moe`.

use ferrogemm::Moe;
use ferrogemm::internals::{MoeBuffers, MoeStep};
use pyo3::prelude::*;

use super::activate::read_activation;
use crate::call::{Call, Gradients, Names, Object};
use crate::error::{Failure, Result};
use crate::format::Format;
use crate::options::{choice, count, flag, scalar};

const STEPS: &[(&str, MoeStep)] = &[
    ("sort", MoeStep::Sort),
    ("gather", MoeStep::Gather),
    ("sort and gather", MoeStep::SortAndGather),
    ("activate", MoeStep::Activate),
    ("combine", MoeStep::Combine),
];

const SHARED: [Names; 2] = [
    Names { values: "shared_gate_up", scales: "shared_gate_up's scales" },
    Names { values: "shared_down", scales: "shared_down's scales" },
];

/// Runs a mixture-of-experts layer, and returns its result, [T, H].
///
/// `tokens` is [T, H]: floats, or a pair of E4M3 values and scales. `ids` and `weights` are
/// [T, top_k]. `gate_up` [E, 2 I, H] and `down` [E, H, I] are in BF16, FP16 or any quantized format,
/// and belong to the experts with ids from `first_expert` on; any other id adds nothing.
/// `total_experts`, on all devices together, only steers the planner.
///
/// `activation` is "swiglu", "swiglu_oai", "geglu", "geglu_tanh", "situ", whose `situ_betas` are
/// (4, 25) unless given, or "relu2", for which `gate_up` holds only ups. `clamp` first caps the gate
/// and the up's magnitude. `up_first` exchanges gates and ups, and under `interleaved` they take
/// turns row by row. `activation_format`, "token" or "mxfp8", quantizes what both weights multiply.
///
/// `gate_up_bias` is [E, 2 I] and `down_bias` [E, H]. Under `weights_on_input` the routing weights
/// multiply the experts' inputs. `shared_gate_up` [2 S, H] and `shared_down` [H, S] add an expert
/// for every token, times any `shared_weights` [T]. Without `out` or `out_dtype` the result has the
/// type of `tokens`, or BF16 for FP8.
#[pyfunction]
#[pyo3(signature = (
    tokens, ids, weights, gate_up, down, *, first_expert=None, total_experts=None, up_first=None,
    clamp=None, activation=None, situ_betas=None, activation_format=None, interleaved=None,
    gate_up_bias=None, down_bias=None, weights_on_input=None, shared_gate_up=None, shared_down=None,
    shared_weights=None, out=None, out_dtype=None, settings=None
))]
#[pyo3(text_signature = "(tokens, ids, weights, gate_up, down, *, first_expert=0, \
    total_experts=None, up_first=False, clamp=None, activation='swiglu', situ_betas=None, \
    activation_format=None, interleaved=False, gate_up_bias=None, down_bias=None, \
    weights_on_input=False, shared_gate_up=None, shared_down=None, shared_weights=None, out=None, \
    out_dtype=None, settings=None)")]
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
    activation: Option<&Object<'py>>,
    situ_betas: Option<&Object<'py>>,
    activation_format: Option<&Object<'py>>,
    interleaved: Option<&Object<'py>>,
    gate_up_bias: Option<&Object<'py>>,
    down_bias: Option<&Object<'py>>,
    weights_on_input: Option<&Object<'py>>,
    shared_gate_up: Option<&Object<'py>>,
    shared_down: Option<&Object<'py>>,
    shared_weights: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(tokens.py(), settings, Gradients::Refuse, |call| {
        let moe = &mut read_layer(call, [tokens, ids, weights, gate_up, down])?;
        let format = activation_format.map(|format| Format::read("activation_format", format));
        set(moe, count("total_experts", total_experts)?, Moe::total_experts);
        set(moe, count("first_expert", first_expert)?, Moe::first_expert);
        set(moe, flag("up_first", up_first)?, Moe::up_first);
        set(moe, scalar("clamp", clamp, "a float or None")?, Moe::clamp);
        set(moe, read_activation(activation, situ_betas)?, Moe::activation);
        set(moe, format.transpose()?, Moe::activation_format);
        set(moe, flag("interleaved", interleaved)?, Moe::interleaved);
        set(moe, call.optional("gate_up_bias", gate_up_bias)?, Moe::gate_up_bias);
        set(moe, call.optional("down_bias", down_bias)?, Moe::down_bias);
        set(moe, flag("weights_on_input", weights_on_input)?, Moe::weights_on_input);
        set(moe, call.optional("shared_weights", shared_weights)?, Moe::shared_weights);
        match (shared_gate_up, shared_down) {
            (None, None) => {}
            (Some(first), Some(second)) => {
                *moe = moe.shared_expert(
                    call.operand(SHARED[0], first)?,
                    call.operand(SHARED[1], second)?,
                )
            }
            (first, _) => {
                let missing = SHARED[usize::from(first.is_some())].values;
                return Err(Failure::invalid(missing, "both weights of the shared expert", "None"));
            }
        }
        call.run(&*moe, ["out"], out, out_dtype)
    })
}

/// As `Given::given`, but the builder is large, so an absent option does not move it.
fn set<'a, T>(moe: &mut Moe<'a>, option: Option<T>, setter: fn(Moe<'a>, T) -> Moe<'a>) {
    if let Some(value) = option {
        *moe = setter(*moe, value);
    }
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
