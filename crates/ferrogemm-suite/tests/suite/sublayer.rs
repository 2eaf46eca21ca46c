//! A norm with the linear layer or MLP behind it, against the separate calls.

use ferrogemm::DType::{self, BF16, E4M3, F16, F32};
use ferrogemm::internals::{KernelPath, Operation, Sublayer};
use ferrogemm::{Linear, Operand, RmsNorm, Stream, Tensor};
use ferrogemm_suite::{
    Array, Coded, Data, Factor, Format, Kind, Layout, Placed, PlacedFactor, Rng, Scaling, Target,
    Test, forcing, tests,
};

use crate::faults::assert_blames;

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => a_normalized_layer_has_the_bits_of_its_steps, mlps_match_their_steps,
            mlps_of_other_formats, invariant_mlps_keep_a_tokens_bits;
        Kind::KERNELS => every_fused_tiling;
        &[Kind::Cpu] => bad_sublayers_are_refused]
}

const EPS: f32 = 1e-5;

fn gaussian(stream: &Stream, dtype: DType, shape: &[usize], layout: Layout, seed: u64) -> Placed {
    let array = Array::random(dtype, shape, Data::Gaussian, &mut Rng::with_seed(seed));
    Placed::input(stream, &array, layout)
}

fn fp8(stream: &Stream, shape: [usize; 2], scaling: Scaling) -> PlacedFactor {
    let weight = Factor::random(E4M3, &shape, scaling, Data::Gaussian, &mut Rng::with_seed(7));
    PlacedFactor::new(stream, &weight, Layout::ROWS, Layout::ROWS)
}

fn result(stream: &Stream, call: &impl Operation<1>, dtype: DType) -> Placed {
    let [output] = call.outputs().unwrap();
    let mut out = Placed::blank(stream, dtype, &output.shape, Layout::ROWS);
    call.dispatch(stream, [out.tensor_mut()]).unwrap();
    out
}

fn invariant(stream: &Stream) -> Stream {
    let mut settings = stream.settings();
    settings.batch_invariant = true;
    stream.clone().with_settings(settings)
}

fn a_normalized_layer_has_the_bits_of_its_steps(target: &Target) {
    let cases = [
        (BF16, [0, 256], Layout::ROWS),
        (BF16, [1, 1024], Layout::ROWS),
        // Rows that share a warp, and rows too short for the norm to quantize them.
        (BF16, [19, 256], Layout::PADDED_ROWS),
        (BF16, [19, 64], Layout::ROWS),
        (F16, [3, 1001], Layout::ODD_OFFSET),
        (F32, [2, 8400], Layout::ROWS),
    ];
    target.each(cases, |target, &(dtype, shape @ [m, k], layout)| {
        let stream = &invariant(&target.stream);
        let [x, residual] = [1, 2].map(|seed| gaussian(stream, dtype, &shape, layout, seed));
        let [gain, bias] = [k, 24].map(|len| gaussian(stream, dtype, &[len], Layout::ROWS, 3));
        let weight = fp8(stream, [24, k], Scaling::Block);
        let steps = |normalized: &Placed| {
            let layer = Linear::new(normalized.tensor(), weight.operand()).bias(bias.tensor());
            result(stream, &layer, dtype).read()
        };
        let norm = RmsNorm::new(x.tensor(), gain.tensor(), EPS);
        let sublayer = Sublayer::linear(x.tensor(), weight.operand(), Some(bias.tensor()));
        let found = result(stream, &sublayer.normalized(gain.tensor(), EPS), dtype);
        found.read().assert_equals(&steps(&result(stream, &norm, dtype)));

        let blank = |shape| Placed::blank(stream, dtype, shape, Layout::ROWS);
        let [mut normalized, mut sum, mut own_sum] = [(); 3].map(|()| blank(&shape));
        let mut out = Placed::blank(stream, dtype, &[m, 24], Layout::ROWS);
        norm.run_with_residual(
            stream,
            residual.tensor(),
            normalized.tensor_mut(),
            sum.tensor_mut(),
        )
        .unwrap();
        sublayer
            .added_and_normalized(residual.tensor(), gain.tensor(), EPS)
            .dispatch(stream, [out.tensor_mut(), own_sum.tensor_mut()])
            .unwrap();
        out.read().assert_equals(&steps(&normalized));
        own_sum.read().assert_equals(&sum.read());
    });
}

/// Rounding gates and ups moves a few activations by a step of E4M3.
fn assert_mlp(stream: &Stream, plan: Option<&str>, x: Tensor<'_>, weights: [Operand<'_>; 2]) {
    let (&[tokens, hidden], [gate_up, down]) = (x.shape(), weights) else { unreachable!() };
    // Small inputs keep the gates near the bend.
    let gain = Placed::input(stream, &Array::filled(F32, &[hidden], 0.02), Layout::ROWS);
    let normalized = result(stream, &RmsNorm::new(x, gain.tensor(), EPS), x.dtype());
    let projected = result(stream, &Linear::new(normalized.tensor(), gate_up), F32).read();
    let width = projected.shape[1] / 2;
    let activated = Array::from_fn(x.dtype(), &[tokens, width], |at| {
        let [gate, up] = [0, width].map(|first| projected.row(0, at / width)[first + at % width]);
        gate / (1.0 + (-gate).exp()) * up
    });
    let activated = Placed::input(stream, &activated, Layout::ROWS);
    let expected = result(stream, &Linear::new(activated.tensor(), down), F32).read();

    let with_norm = Sublayer::mlp(x, gate_up, down).normalized(gain.tensor(), EPS);
    for mlp in [with_norm, Sublayer::mlp(normalized.tensor(), gate_up, down)] {
        let found = result(&forcing(stream, plan), &mlp, F32).read();
        for token in 0..tokens {
            let pairs = found.row(0, token).iter().zip(expected.row(0, token));
            let [error, size] = pairs.fold([0.0; 2], |[error, size], (found, expected)| {
                [error + (found - expected).powi(2), size + expected.powi(2)]
            });
            assert!(error <= 0.05_f64.powi(2) * size, "token {token}: {error} of {size}");
        }
    }
}

fn assert_fp8_mlp(
    stream: &Stream,
    plan: Option<&str>,
    [tokens, hidden, width]: [usize; 3],
    scaling: Scaling,
) {
    let x = gaussian(stream, BF16, &[tokens, hidden], Layout::ROWS, 1);
    let weights = [[2 * width, hidden], [hidden, width]].map(|shape| fp8(stream, shape, scaling));
    assert_mlp(stream, plan, x.tensor(), weights.each_ref().map(PlacedFactor::operand));
}

fn mlps_match_their_steps(target: &Target) {
    let cases = [
        (None, [3, 256, 0], Scaling::Block),
        (None, [1, 256, 1152], Scaling::Block),
        (Some("unfused"), [19, 200, 72], Scaling::Row),
        (Some("fused"), [70, 272, 256], Scaling::Block),
    ];
    target.each(cases, |target, &(plan, sizes, scaling)| {
        assert_fp8_mlp(&target.stream, plan, sizes, scaling);
    });
}

fn mlps_of_other_formats(target: &Target) {
    let cases = [(BF16, Format::MXFP4), (F16, Format::int4(F16, 64, true)), (BF16, Format::BF16)];
    target.each(cases, |target, &(dtype, format)| {
        let (stream, rng) = (&target.stream, &mut Rng::with_seed(0));
        let x = gaussian(stream, dtype, &[5, 128], Layout::ROWS, 1);
        let weights = [[128, 128], [128, 64]]
            .map(|shape| Coded::random(format, &shape, rng).place(stream, [Layout::ROWS; 2]));
        assert_mlp(stream, None, x.tensor(), weights.each_ref().map(|weight| weight.operand()));
    });
}

fn every_fused_tiling(target: &Target) {
    let plans: &[_] = match target.path() {
        Some(KernelPath::Hopper) => {
            &["fused_64x256", "fused_128x256_sharedrows", "fused_128x256_sharedcols"]
        }
        _ => &["fused"],
    };
    target.each(plans, |target, &&plan| {
        assert_fp8_mlp(&target.stream, Some(plan), [135, 128, 384], Scaling::Block);
    });
}

fn invariant_mlps_keep_a_tokens_bits(target: &Target) {
    let stream = &invariant(&target.stream);
    let x = gaussian(stream, BF16, &[20, 256], Layout::ROWS, 1);
    let [gate_up, down] = [[256, 256], [256, 128]].map(|shape| fp8(stream, shape, Scaling::Block));
    let first_of = |tokens| {
        let x = x.tensor().as_strided(0, &[tokens, 256], &[256, 1]).unwrap();
        let out = result(stream, &Sublayer::mlp(x, gate_up.operand(), down.operand()), F32);
        out.read().row(0, 0).to_vec()
    };
    assert_eq!(first_of(1), first_of(20));
}

fn bad_sublayers_are_refused(target: &Target) {
    let stream = &target.stream;
    let blank = |shape: &[usize]| Placed::blank(stream, BF16, shape, Layout::ROWS);
    let [x, wide, square, gain] = [&[2, 8][..], &[16, 8], &[8, 8], &[8]].map(blank);
    let [x, wide, square, gain] = [&x, &wide, &square, &gain].map(Placed::tensor);
    let (mut out, mut sum) = (blank(&[2, 8]), blank(&[2, 8]));
    let linear = Sublayer::linear(x, square.into(), None);
    for (name, sublayer) in [
        ("down", Sublayer::mlp(x, wide.into(), wide.into())),
        ("gate_up", Sublayer::mlp(x, gain.into(), square.into())),
        ("out", Sublayer::linear(x, wide.into(), None)),
        ("weight", linear.normalized(x, EPS)),
        ("eps", linear.normalized(gain, -1.0)),
    ] {
        assert_blames(sublayer.dispatch(stream, [out.tensor_mut()]), name);
    }
    let added = linear.added_and_normalized(square, gain, EPS);
    assert_blames(added.dispatch(stream, [out.tensor_mut(), sum.tensor_mut()]), "residual");
}
