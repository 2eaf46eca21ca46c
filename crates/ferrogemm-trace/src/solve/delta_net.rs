//! The programs for the gated delta net: decoding, several tokens (MTP) and prefill.

use super::program::{Program, Solved};
use super::signature::{F32, FLOATS, INDICES, Parameter, SCALAR, bind, same_dtype};
use crate::schema::Definition;

const SCALE: Parameter = Parameter("scale", FLOATS, SCALAR);
/// The references take a scale of zero for the usual one.
const OPTIONS: &str =
    "options = dict(a=a, b=b, a_log=a_log, dt_bias=dt_bias, scale=scale or None, out=out)";

/// The tensors that have a row for each token, under these axes.
struct Tokens {
    keys: &'static str,
    values: &'static str,
    gates: &'static str,
}

const BATCHED: Tokens = Tokens { keys: "BTGK", values: "BTHV", gates: "BTH" };
const RAGGED: Tokens = Tokens { keys: "TGK", values: "THV", gates: "TH" };

pub fn program(definition: &Definition) -> Solved {
    // Nothing else tells the two axes of a square state apart.
    let kind = definition.name.strip_suffix("_k_last").and_then(|name| name.split('_').nth(1));
    let state = Parameter("state", F32, "BHVK");
    let pool = [Parameter("state", F32, "PHVK"), Parameter("slots", INDICES, "B")];
    let (tokens, start, rest, body): (_, &[_], &[_], _) = match kind {
        Some("decode") => (
            BATCHED,
            &[state],
            &[SCALE],
            "state = torch.zeros_like(new_state) if state is None else state
            ferrogemm.gated_delta_net(q, k, v, new_state, initial_states=state, **options)",
        ),
        // The reference stores each step's state, and leaves the pool as it was.
        Some("mtp") => (
            BATCHED,
            &pool,
            &[SCALE, Parameter("steps", F32, "PTHVK")],
            "ferrogemm.gated_delta_net(q, k, v, steps, slots=slots, initial_states=state, **options)
            new_state.copy_(state)",
        ),
        // The reference gives an empty sequence a state of zeros.
        Some("prefill") => (
            RAGGED,
            &[state],
            &[Parameter("offsets", INDICES, "O"), SCALE],
            "state = torch.zeros_like(new_state) if state is None else state
            slots = torch.arange(len(state), device=q.device).masked_fill_(offsets[1:] == offsets[:-1], -1)
            start = dict(initial_states=state, initial_slots=slots)
            ferrogemm.gated_delta_net(q, k, v, new_state, offsets=offsets, **start, **options)",
        ),
        _ => return Err("the only gated delta nets are gdn_{decode,mtp,prefill}_*_k_last".into()),
    };
    let Tokens { keys, values, gates } = tokens;
    let heads = [
        Parameter("q", FLOATS, keys),
        Parameter("k", FLOATS, keys),
        Parameter("v", FLOATS, values),
    ];
    let gates = [
        Parameter("a_log", FLOATS, "H"),
        Parameter("a", FLOATS, gates),
        Parameter("dt_bias", FLOATS, "H"),
        Parameter("b", FLOATS, gates),
    ];
    let outputs = [Parameter("out", FLOATS, values), Parameter("new_state", F32, start[0].2)];
    let parameters = [&heads[..], start, &gates, rest, &outputs].concat();
    let axes = bind(definition, &parameters, 2)?;
    same_dtype(definition.inputs[..3].iter().chain(&definition.outputs[..1]))?;
    let value_heads = axes.size('H')?;
    axes.require('G', |heads| value_heads.is_multiple_of(heads), "a divisor of the value heads")?;
    let body = format!("{OPTIONS}\n{body}");
    Ok(Program::new(
        "The gated delta rule, with its gates computed in the kernel.",
        &parameters,
        &body,
    ))
}
