//! Calls of the gated delta net that must fail.

use ferrogemm::DType::{self, BF16, F16, F32, I32};
use ferrogemm::{DeltaGates, GatedDeltaNet, Result};
use ferrogemm_suite::{Array, Layout, Placed, Target};

use crate::faults::{assert_blames, assert_lacks_kernel};

type Argument = (&'static str, DType, &'static [usize]);

/// Later arguments replace earlier ones of the same name.
fn call(target: &Target, arguments: &[Argument]) -> Result<()> {
    let find = |name| {
        let &(_, dtype, shape) = arguments.iter().rfind(|argument| argument.0 == name)?;
        let flat = Array::filled(dtype, &[shape.iter().product()], 0.0);
        let strides = Vec::from_iter((1..=shape.len()).map(|axis| shape[axis..].iter().product()));
        Some((Placed::input(&target.stream, &flat, Layout::ROWS), shape, strides))
    };
    let names = [
        "query",
        "key",
        "value",
        "g",
        "beta",
        "offsets",
        "slots",
        "initial_states",
        "initial_slots",
    ];
    let inputs = names.map(find);
    let [query, key, value, g, beta, optional @ ..] = inputs.each_ref().map(|input| {
        let (placed, shape, strides): &(Placed, _, Vec<usize>) = input.as_ref()?;
        placed.tensor().as_strided(0, shape, strides).ok()
    });
    let gates = DeltaGates::Ready { g: g.unwrap(), beta: beta.unwrap() };
    let mut net = GatedDeltaNet::new(query.unwrap(), key.unwrap(), value.unwrap(), gates);
    let setters = [
        GatedDeltaNet::offsets,
        GatedDeltaNet::slots,
        GatedDeltaNet::initial_states,
        GatedDeltaNet::initial_slots,
    ];
    for (set, tensor) in setters.into_iter().zip(optional) {
        net = tensor.map_or(net, |tensor| set(net, tensor));
    }
    let mut outputs = ["out", "states"].map(|name| find(name).unwrap());
    let [out, states] = outputs
        .each_mut()
        .map(|(placed, shape, strides)| placed.tensor_mut().as_strided(0, shape, strides).unwrap());
    net.run(&target.stream, out, states)
}

const SOUND: &[Argument] = &[
    ("query", BF16, &[2, 2, 8]),
    ("key", BF16, &[2, 2, 8]),
    ("value", BF16, &[2, 4, 4]),
    ("g", F32, &[2, 4]),
    ("beta", BF16, &[2, 4]),
    ("out", BF16, &[2, 4, 4]),
    ("states", F32, &[2, 4, 4, 8]),
];

pub fn bad_calls_are_refused(target: &Target) {
    let faults: [(&str, Argument); 17] = [
        ("query", ("query", BF16, &[2, 16])),
        ("query", ("query", BF16, &[2, 0, 8])),
        ("key", ("key", F16, &[2, 2, 8])),
        ("key", ("key", BF16, &[2, 1, 8])),
        ("value", ("value", BF16, &[2, 3, 4])),
        ("g", ("g", F32, &[2, 2])),
        ("beta", ("beta", I32, &[2, 4])),
        ("out", ("out", F32, &[2, 4, 4])),
        ("states", ("states", BF16, &[2, 4, 4, 8])),
        ("states", ("states", F32, &[2, 4, 8, 4])),
        ("states", ("states", F32, &[3, 4, 4, 8])),
        ("offsets", ("offsets", I32, &[0])),
        ("slots", ("slots", I32, &[3])),
        ("initial_slots", ("slots", I32, &[2, 3])),
        ("initial_slots", ("initial_slots", F32, &[2])),
        ("initial_states", ("states", F32, &[2, 1, 4, 4, 8])),
        ("initial_states", ("initial_states", F32, &[1, 4, 4, 8])),
    ];
    for (blamed, argument) in faults {
        assert_blames(call(target, &[SOUND, &[argument]].concat()), blamed);
    }
}

pub fn other_head_sizes_lack_kernels(target: &Target) {
    assert_lacks_kernel(call(target, SOUND), "value");
}
