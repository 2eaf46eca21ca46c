//! Gated activations, against float64 and against quantizing apart.

use ferrogemm::DType::{BF16, F16, F32, I32};
use ferrogemm::{Activate, Activation, Format, TensorMut};
use ferrogemm_suite::{Array, Kind, Layout, Placed, Target, Test, tests};

use crate::faults::assert_blames;
use crate::quantized_rows::{assert_same, gaussian, quantized, results};

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => activations_match_float64, quantizing_starts_from_fp32;
        &[Kind::Cpu] => bad_activations_are_refused]
}

fn exact(activation: Activation, gate: f64, up: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match activation {
        Activation::SwiGlu => gate * sigmoid(gate) * up,
        Activation::SwiGluOai => gate * sigmoid(1.702 * gate) * (up + 1.0),
        _ => gate * (0.5 + 0.5 * (0.797_884_56 * (gate + 0.044715 * gate.powi(3))).tanh()) * up,
    }
}

fn activations_match_float64(target: &Target) {
    let cases = [
        (Activation::SwiGlu, BF16, vec![5, 1040], Layout::PADDED_ROWS, None, 4e-3),
        (Activation::SwiGlu, BF16, vec![0, 8], Layout::ROWS, None, 0.0),
        (Activation::SwiGluOai, F16, vec![2, 3, 77], Layout::SPACED, Some(1.0), 5e-4),
        (Activation::GeGluTanh, F32, vec![3, 130], Layout::COLUMNS, None, 2e-5),
    ];
    target.each(cases, |target, (activation, dtype, shape, layout, limit, tolerance)| {
        let stream = &target.stream;
        let [gate, up] = [1, 2].map(|seed| gaussian(stream, *dtype, shape, *layout, seed));
        let call = Activate::new(gate.tensor(), up.tensor(), *activation);
        let [out] = results(stream, &limit.map_or(call, |limit| call.clamp(limit)), *layout);
        let limit = limit.map_or(f64::INFINITY, f64::from);
        let inputs = gate.initial.values.iter().zip(&up.initial.values);
        for (found, (gate, up)) in out.read().values.iter().zip(inputs) {
            let wanted = exact(*activation, gate.min(limit), up.clamp(-limit, limit));
            assert!((found - wanted).abs() <= wanted.abs() * tolerance + 1e-7, "{found}, {wanted}");
        }
    });
}

fn quantizing_starts_from_fp32(target: &Target) {
    let cases = [
        (Format::FP8_TOKEN, vec![3, 1160], Layout::ROWS),
        (Format::MXFP8, vec![2, 3, 77], Layout::PADDED_COLUMNS),
    ];
    target.each(cases, |target, (format, shape, layout)| {
        let stream = &target.stream;
        let [gate, up] = [1, 2].map(|seed| gaussian(stream, BF16, shape, *layout, seed));
        let [wide_gate, wide_up] = [&gate, &up].map(|narrow| {
            let wide = Array::from_fn(F32, shape, |at| narrow.initial.values[at]);
            Placed::input(stream, &wide, Layout::ROWS)
        });
        let wide = Activate::new(wide_gate.tensor(), wide_up.tensor(), Activation::SwiGlu);
        let [floats] = results(stream, &wide, Layout::ROWS);
        let fused =
            Activate::new(gate.tensor(), up.tensor(), Activation::SwiGlu).quantized(*format);
        assert_same(&results(stream, &fused, *layout), &quantized(stream, &floats, *format));
    });
}

fn bad_activations_are_refused(target: &Target) {
    let stream = &target.stream;
    let blank = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (x, other, mut out) = (blank(F32, &[4, 4]), blank(F32, &[4, 5]), blank(F32, &[4, 4]));
    let (integers, halves, vector) = (blank(I32, &[4, 4]), blank(F16, &[4, 4]), blank(F32, &[4]));
    fn swiglu<'a>(gate: &'a Placed, up: &'a Placed) -> Activate<'a> {
        Activate::new(gate.tensor(), up.tensor(), Activation::SwiGlu)
    }
    for (name, call) in [
        ("gate", swiglu(&integers, &integers)),
        ("gate", swiglu(&vector, &vector)),
        ("up", swiglu(&x, &other)),
        ("up", swiglu(&x, &halves)),
        ("clamp", swiglu(&x, &x).clamp(f32::NAN)),
        ("out", swiglu(&other, &other)),
    ] {
        assert_blames(call.run(stream, out.tensor_mut()), name);
    }
    // SAFETY: the memory is writable, and the call is refused before it is touched.
    let alias = unsafe { TensorMut::assume_writable(x.tensor()) };
    assert_blames(swiglu(&x, &x).run(stream, alias), "out");
    let ungated = Activate::new(x.tensor(), x.tensor(), Activation::Relu2);
    let result = ungated.run(stream, out.tensor_mut());
    assert!(matches!(result, Err(ferrogemm::Error::Unsupported(_))), "{result:?}");
}
