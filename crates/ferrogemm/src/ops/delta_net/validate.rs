//! Checks the arguments of the gated delta net.

use super::job::{Pool, Recurrence, Sizes, Tokens, by_sequence};
use super::{DeltaGates, GatedDeltaNet};
use crate::tensor::check;
use crate::{DType, Device, Error, Result, Tensor};

/// The CPU holds a head's whole state.
const LARGEST_HEAD: usize = 1024;

/// Checks the queries, keys, values and offsets, which give all sizes.
pub(super) fn sizes(net: &GatedDeltaNet<'_>, device: Device) -> Result<Sizes> {
    let GatedDeltaNet { query, key, value, offsets, .. } = net;
    check::input("query", query, device, check::FLOATS)?;
    let ([batch, tokens], key_heads, key_size) = match (query.shape(), offsets) {
        (&[tokens, heads, size] | &[1, tokens, heads, size], Some(_)) => ([1, tokens], heads, size),
        (&[batch, heads, size], None) => ([batch, 1], heads, size),
        (&[batch, tokens, heads, size], None) => ([batch, tokens], heads, size),
        (_, Some(_)) => {
            let expected =
                "shape [tokens, heads, K] or [1, tokens, heads, K], as there are offsets";
            return Err(check::wrong_shape("query", expected, query));
        }
        (_, None) => {
            let expected = "shape [sequences, tokens, heads, K] or [sequences, heads, K]";
            return Err(check::wrong_shape("query", expected, query));
        }
    };
    if key_heads == 0 || key_size == 0 {
        return Err(check::wrong_shape("query", "at least one head and one column", query));
    }
    check::input("key", key, device, &[query.dtype()])?;
    check::shape("key", key, query.shape())?;
    check::input("value", value, device, &[query.dtype()])?;
    let leading = &query.shape()[..query.shape().len() - 2];
    let (value_heads, value_size) = match value.shape().strip_prefix(leading) {
        Some(&[heads, size]) if heads.is_multiple_of(key_heads) => (heads, size),
        _ => {
            let expected =
                format!("shape {leading:?}, then a multiple of {key_heads} heads, and V");
            return Err(check::wrong_shape("value", expected, value));
        }
    };
    for (name, size) in [("query", key_size), ("value", value_size)] {
        if size > LARGEST_HEAD {
            let taken = format!("heads of up to {LARGEST_HEAD}");
            return Err(Error::unsupported(name, taken, size.to_string()));
        }
    }
    let mut sequences = batch;
    if let Some(offsets) = offsets {
        check::input("offsets", offsets, device, check::INDICES)?;
        let &[count @ (1..)] = offsets.shape() else {
            return Err(check::wrong_shape("offsets", "shape [sequences + 1]", offsets));
        };
        sequences = count - 1;
    }
    Ok(Sizes { sequences, tokens, key_heads, value_heads, key_size, value_size })
}

pub(super) fn job(
    net: &GatedDeltaNet<'_>,
    out: &Tensor<'_>,
    states: Option<&Tensor<'_>>,
    device: Device,
) -> Result<Recurrence> {
    let sizes = sizes(net, device)?;
    let GatedDeltaNet { query, key, value, .. } = net;
    let scale = net.scale.unwrap_or((sizes.key_size as f32).sqrt().recip());
    if !scale.is_finite() {
        return Err(Error::invalid("scale", "a finite number", scale));
    }
    let (gates, weights) = match &net.gates {
        DeltaGates::Ready { g, beta } => ([("g", g), ("beta", beta)], None),
        DeltaGates::Raw { a, b, a_log, dt_bias } => {
            ([("a", a), ("b", b)], Some([("a_log", a_log), ("dt_bias", dt_bias)]))
        }
    };
    let head_axis = value.shape().len() - 2;
    for (name, gate) in gates {
        check::input(name, gate, device, check::FLOATS)?;
        check::shape(name, gate, &value.shape()[..=head_axis])?;
    }
    for &(name, weight) in weights.iter().flatten() {
        check::input(name, weight, device, check::FLOATS)?;
        check::shape(name, weight, &[sizes.value_heads])?;
    }
    check::output("out", out, device, &[value.dtype()])?;
    check::shape("out", out, value.shape())?;
    let (source, steps) = pools(net, states, &sizes, device)?;

    let inputs = [
        ("query", Some(query)),
        ("key", Some(key)),
        ("value", Some(value)),
        ("offsets", net.offsets.as_ref()),
        ("slots", net.slots.as_ref()),
        ("initial_slots", net.initial_slots.as_ref()),
    ];
    for (name, output) in [("out", Some(out)), ("states", states)] {
        let Some(output) = output else { continue };
        check::disjoint(name, output, &inputs)?;
        for &(gate_name, gate) in gates.iter().chain(weights.iter().flatten()) {
            check::disjoint(name, output, &[(gate_name, Some(gate))])?;
        }
    }
    let initial = net.initial_states.as_ref();
    check::disjoint("out", out, &[("states", states), ("initial_states", initial)])?;
    if let Some(states) = states {
        let other = initial.filter(|initial| !initial.is_same_view(states));
        check::disjoint("states", states, &[("initial_states", other)])?;
    }

    let [sequence, token] = match (head_axis, net.offsets) {
        (2, _) => [Some(0), Some(1)],
        (_, Some(_)) => [None, Some(0)],
        (_, None) => [Some(0), None],
    };
    let rows = |tensor| Tokens::of(tensor, [sequence, token, Some(head_axis), Some(head_axis + 1)]);
    Ok(Recurrence {
        sizes,
        query: rows(query),
        key: rows(key),
        value: rows(value),
        out: rows(out),
        gates: gates.map(|(_, gate)| Tokens::of(gate, [sequence, token, Some(head_axis), None])),
        gate_weights: weights
            .map(|pair| pair.map(|(_, weight)| Tokens::of(weight, [None, None, Some(0), None]))),
        offsets: net.offsets.as_ref().map(by_sequence),
        source,
        target: states.filter(|_| steps != Some(0)).map(|it| Pool::of(it, net.slots.as_ref())),
        steps,
        normalize: net.normalize,
        scale,
    })
}

/// Checks both pools and their slots. Returns the one to start from, and the steps that are stored.
fn pools(
    net: &GatedDeltaNet<'_>,
    states: Option<&Tensor<'_>>,
    sizes: &Sizes,
    device: Device,
) -> Result<(Option<Pool>, Option<usize>)> {
    let &Sizes { sequences, value_heads, value_size, key_size, .. } = sizes;
    // Gives the length of the axis of steps, if the pool may have one and does.
    let check_pool = |name, pool: &Tensor<'_>, has_slots: bool, may_step: bool| {
        let (slots, steps) = match pool.shape().strip_suffix(&[value_heads, value_size, key_size]) {
            Some(&[slots]) => (slots, None),
            Some(&[slots, steps]) if may_step => (slots, Some(steps)),
            _ => {
                let expected = format!("shape [slots, {value_heads}, {value_size}, {key_size}]");
                return Err(check::wrong_shape(name, expected, pool));
            }
        };
        if !has_slots && slots != sequences {
            let expected = format!("a state for each of {sequences} sequences, or else slots");
            return Err(check::wrong_shape(name, expected, pool));
        }
        Ok(steps)
    };
    let mut steps = None;
    if let Some(states) = states {
        check::output("states", states, device, &[DType::F32])?;
        steps = check_pool("states", states, net.slots.is_some(), true)?;
        if steps.is_some() && net.initial_states.is_none() {
            let expected = "a pool to start from, as states has an axis of steps";
            return Err(Error::invalid("initial_states", expected, "none"));
        }
    }
    if let Some(slots) = &net.slots {
        check::input("slots", slots, device, check::INDICES)?;
        match *slots.shape() {
            [rows, cols] if rows == sequences && states.is_some() && steps.is_none() => {
                steps = Some(cols);
            }
            _ => check::shape("slots", slots, &[sequences])?,
        }
    }
    let initial_slots = net.initial_slots.as_ref().or(net.slots.as_ref());
    if let Some(slots) = &net.initial_slots {
        check::input("initial_slots", slots, device, check::INDICES)?;
        check::shape("initial_slots", slots, &[sequences])?;
    } else if initial_slots.is_some_and(|slots| slots.shape().len() == 2) {
        let expected = "the slots to start from, as slots has an axis of steps";
        return Err(Error::invalid("initial_slots", expected, "none"));
    }
    if let Some(initial) = &net.initial_states {
        check::input("initial_states", initial, device, &[DType::F32])?;
        check_pool("initial_states", initial, initial_slots.is_some(), false)?;
    }
    let source = net.initial_states.as_ref().or(states);
    if source.is_none() && initial_slots.is_some() {
        return Err(Error::invalid("initial_states", "a pool, as there are slots", "none"));
    }
    Ok((source.map(|pool| Pool::of(pool, initial_slots)), steps))
}
