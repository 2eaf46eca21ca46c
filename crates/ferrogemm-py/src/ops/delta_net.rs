//! `ferrogemm.gated_delta_net`.

use ferrogemm::internals::Operation;
use ferrogemm::{DeltaGates, GatedDeltaNet};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object};
use crate::error::{Failure, Result};
use crate::options::{Given, flag, float};

/// Returns the gated delta rule's results, in the shape of `value`, and updates `states` in place.
///
/// `query` and `key` are `[..., key heads, K]`, `value` is `[..., value heads, V]`, and `states` is
/// an FP32 pool of `[slots, value heads, V, K]`, or None to store nothing. The gates are either `g`
/// and `beta`, or `a`, `b`, `a_log` and `dt_bias`.
#[pyfunction]
#[pyo3(signature = (
    query, key, value, states, *, g=None, beta=None, a=None, b=None, a_log=None, dt_bias=None,
    offsets=None, slots=None, initial_states=None, initial_slots=None, normalize=None, scale=None,
    out=None, settings=None,
))]
pub fn gated_delta_net<'py>(
    query: &Object<'py>,
    key: &Object<'py>,
    value: &Object<'py>,
    states: Option<&Object<'py>>,
    g: Option<&Object<'py>>,
    beta: Option<&Object<'py>>,
    a: Option<&Object<'py>>,
    b: Option<&Object<'py>>,
    a_log: Option<&Object<'py>>,
    dt_bias: Option<&Object<'py>>,
    offsets: Option<&Object<'py>>,
    slots: Option<&Object<'py>>,
    initial_states: Option<&Object<'py>>,
    initial_slots: Option<&Object<'py>>,
    normalize: Option<&Object<'py>>,
    scale: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(query.py(), settings, Gradients::Refuse, |call| {
        let (query, key) = (call.tensor("query", query)?, call.tensor("key", key)?);
        let gates = match (g, beta, a, b, a_log, dt_bias) {
            (Some(g), Some(beta), None, None, None, None) => {
                DeltaGates::Ready { g: call.tensor("g", g)?, beta: call.tensor("beta", beta)? }
            }
            (None, None, Some(a), Some(b), Some(a_log), Some(dt_bias)) => DeltaGates::Raw {
                a: call.tensor("a", a)?,
                b: call.tensor("b", b)?,
                a_log: call.tensor("a_log", a_log)?,
                dt_bias: call.tensor("dt_bias", dt_bias)?,
            },
            _ => {
                let expected = "either g and beta, or a, b, a_log and dt_bias";
                return Err(Failure::invalid("gates", expected, "another set"));
            }
        };
        let net = GatedDeltaNet::new(query, key, call.tensor("value", value)?, gates)
            .given(call.optional("offsets", offsets)?, GatedDeltaNet::offsets)
            .given(call.optional("slots", slots)?, GatedDeltaNet::slots)
            .given(call.optional("initial_states", initial_states)?, GatedDeltaNet::initial_states)
            .given(call.optional("initial_slots", initial_slots)?, GatedDeltaNet::initial_slots)
            .given(flag("normalize", normalize)?, GatedDeltaNet::normalize)
            .given(float("scale", scale)?, GatedDeltaNet::scale);
        let Some(states) = states else { return call.run(&net, ["out"], out, None) };
        let out = match out {
            Some(out) => out.clone(),
            None => call.empty(&net.outputs()?[0])?,
        };
        call.write(&net.updating(), [("out", &out), ("states", states)])?;
        Ok(out)
    })
}
