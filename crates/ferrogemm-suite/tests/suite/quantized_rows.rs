//! A norm's quantized result, and the layers that take it.

use ferrogemm::DType::{self, BF16, F16, F32, I32};
use ferrogemm::internals::Operation;
use ferrogemm::{Error, Format, Linear, Moe, Operand, Quantize, RmsNorm, ScaleRule, Stream};
use ferrogemm_suite::{Array, Data, Kind, Layout, Placed, Rng, Target, Test, tests};

use crate::faults::assert_blames;

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => a_quantized_norm_has_the_bits_of_two_steps, layers_take_quantized_rows;
        &[Kind::Cpu] => bad_quantized_rows_are_refused]
}

pub fn gaussian(
    stream: &Stream,
    dtype: DType,
    shape: &[usize],
    layout: Layout,
    seed: u64,
) -> Placed {
    let array = Array::random(dtype, shape, Data::Gaussian, &mut Rng::with_seed(seed));
    Placed::input(stream, &array, layout)
}

pub fn results<const N: usize>(
    stream: &Stream,
    call: &impl Operation<N>,
    layout: Layout,
) -> [Placed; N] {
    let mut made =
        call.outputs().unwrap().map(|it| Placed::blank(stream, it.dtype, &it.shape, layout));
    call.dispatch(stream, made.each_mut().map(Placed::tensor_mut)).unwrap();
    made
}

pub fn quantized(stream: &Stream, x: &Placed, format: Format) -> [Placed; 2] {
    let call = Quantize::to(x.tensor(), format);
    let call = if format == Format::MXFP8 { call.scale_rule(ScaleRule::Ceil) } else { call };
    results(stream, &call, Layout::ROWS)
}

pub fn assert_same(found: &[Placed], wanted: &[Placed]) {
    found.iter().zip(wanted).for_each(|(found, wanted)| found.read().assert_equals(&wanted.read()));
}

fn operand([values, scales]: &[Placed; 2]) -> Operand<'_> {
    Operand::scaled(values.tensor(), scales.tensor())
}

fn a_quantized_norm_has_the_bits_of_two_steps(target: &Target) {
    let cases = [
        (Format::FP8_TOKEN, BF16, vec![2, 3, 1024], Layout::ROWS),
        (Format::MXFP8, F16, vec![2, 2, 1001], Layout::PADDED_COLUMNS),
        // Too short for the norm's own kernel to quantize.
        (Format::FP8_TOKEN, F32, vec![2, 5, 64], Layout::PADDED_ROWS),
        (Format::MXFP8, BF16, vec![0, 64], Layout::ROWS),
    ];
    target.each(cases, |target, (format, dtype, shape, layout)| {
        let stream = &target.stream;
        let [x, residual] = [1, 2].map(|seed| gaussian(stream, *dtype, shape, *layout, seed));
        let weight = gaussian(stream, *dtype, &shape[shape.len() - 1..], Layout::ROWS, 3);
        let norm = RmsNorm::new(x.tensor(), weight.tensor(), 1e-5);
        let [out, sum] = results(stream, &norm.with_residual(residual.tensor()), *layout);
        let [values, scales] = quantized(stream, &out, *format);
        let fused = norm.quantized_with_residual(*format, residual.tensor());
        assert_same(&results(stream, &fused, *layout), &[values, scales, sum]);
    });
}

fn layers_take_quantized_rows(target: &Target) {
    let cases = [(Format::FP8_TOKEN, Format::FP8_BLOCK, 3), (Format::MXFP8, Format::MXFP8, 1)];
    target.each(cases, |target, &(format, weight_format, tokens)| {
        let mut settings = target.stream.settings();
        settings.batch_invariant = true;
        let stream = &target.stream.clone().with_settings(settings);
        let floats = |shape: &[usize]| gaussian(stream, BF16, shape, Layout::ROWS, 1);
        let weights = |shape: &[usize]| quantized(stream, &floats(shape), weight_format);
        let (x, weight) = (floats(&[tokens, 160]), weights(&[24, 160]));
        let rows = quantized(stream, &x, format);
        let [given, usual] = [operand(&rows), x.tensor().into()]
            .map(|x| results(stream, &Linear::of_quantized(x, operand(&weight)), Layout::ROWS));
        assert_same(&given, &usual);

        let (gate_up, down) = (weights(&[2, 64, 160]), weights(&[2, 160, 32]));
        let ids = Array::from_fn(I32, &[tokens, 2], |at| (at % 2) as f64);
        let (ids, shares) = (Placed::input(stream, &ids, Layout::ROWS), floats(&[tokens, 2]));
        let [given, usual] = [operand(&rows), x.tensor().into()].map(|x| {
            let layer =
                Moe::new(x, ids.tensor(), shares.tensor(), operand(&gate_up), operand(&down));
            results(stream, &layer, Layout::ROWS)
        });
        assert_same(&given, &usual);
    });
}

fn bad_quantized_rows_are_refused(target: &Target) {
    let stream = &target.stream;
    let floats = |shape: &[usize]| gaussian(stream, BF16, shape, Layout::ROWS, 1);
    let (x, gain) = (floats(&[4, 128]), floats(&[128]));
    let norm = RmsNorm::new(x.tensor(), gain.tensor(), 1e-5);
    let [mut values, mut scales] = quantized(stream, &x, Format::FP8_TOKEN);
    let mut into =
        |format| norm.run_quantized(stream, format, values.tensor_mut(), scales.tensor_mut());
    assert_blames(into(Format::MXFP8), "scales");
    assert!(matches!(into(Format::FP8_BLOCK), Err(Error::Unsupported(_))));

    let (rows, mut out) = ([values, scales], Placed::blank(stream, BF16, &[4, 4], Layout::ROWS));
    let layer = Linear::of_quantized(operand(&rows), operand(&rows));
    let result = layer.activation_format(Format::MXFP8).run(stream, out.tensor_mut());
    assert_blames(result, "activation_format");
    let result = Linear::of_quantized(operand(&rows), x.tensor()).run(stream, out.tensor_mut());
    assert!(matches!(result, Err(Error::Unsupported(_))), "{result:?}");
    let unscaled = Linear::of_quantized(rows[0].tensor().into(), operand(&rows));
    assert_blames(unscaled.run(stream, out.tensor_mut()), "x");
}
