//! The linear layer, which quantizes its activations into scratch memory.

use ferrogemm::DType::{BF16, E4M3, F16, F32};
use ferrogemm::{Block, Linear};
use ferrogemm_suite::oracle::{self, Expected};
use ferrogemm_suite::{
    Array, Coded, Data, Factor, Format, Kind, Layout, Placed, PlacedFactor, Rng, Scaling, Target,
    Test, tests,
};

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => multiplies_the_quantized_activations, takes_microscaled_weights]
}

fn multiplies_the_quantized_activations(target: &Target) {
    let cases = [
        (BF16, [19, 144, 384], Scaling::Block, Layout::ROWS),
        // As in a weight gradient, whose K is the number of tokens.
        (F16, [48, 32, 135], Scaling::Token, Layout::COLUMNS),
        (BF16, [0, 144, 384], Scaling::Block, Layout::ROWS),
    ];
    target.each(cases, |target, &(dtype, [m, n, k], scaling, layout)| {
        let (stream, rng) = (&target.stream, &mut Rng::with_seed(0));
        // An empty result has no relative error.
        let data = if m == 0 { Data::Exact } else { Data::Gaussian };
        let x = Array::random(dtype, &[m, k], data, rng);
        let weight = Factor::random(E4M3, &[n, k], scaling, data, rng);
        let bias = Array::random(dtype, &[n], data, rng);
        let placed_weight = PlacedFactor::new(stream, &weight, Layout::PADDED_ROWS, Layout::ROWS);
        let placed_x = Placed::input(stream, &x, layout);
        let placed_bias = Placed::input(stream, &bias, Layout::ROWS);
        let mut out = Placed::blank(stream, F32, &[m, n], Layout::ROWS);
        let linear = Linear::new(placed_x.tensor(), placed_weight.operand());
        linear.bias(placed_bias.tensor()).run(stream, out.tensor_mut()).unwrap();

        let x = oracle::quantize(&x, Block::PerToken, false);
        Expected::product(&x, &weight, 1.0, |[_, _, col]| bias.values[col])
            .check(&out.read(), data);
    });
}

/// MXFP8 holds small integers exactly, so quantizing them changes nothing.
fn takes_microscaled_weights(target: &Target) {
    target.each([Format::MXFP8, Format::NVFP4], |target, &format| {
        let (stream, rng, [m, n, k]) = (&target.stream, &mut Rng::with_seed(0), [19, 144, 296]);
        let x = Factor { values: Array::random(BF16, &[m, k], Data::Exact, rng), scales: None };
        let weight = Coded::random(format, &[n, k], rng);
        let placed_weight = weight.place(stream, [Layout::PADDED_ROWS; 2]);
        let placed_x = Placed::input(stream, &x.values, Layout::ROWS);
        let mut out = Placed::blank(stream, F32, &[m, n], Layout::ROWS);
        Linear::new(placed_x.tensor(), placed_weight.operand())
            .run(stream, out.tensor_mut())
            .unwrap();
        Expected::product(&x, &weight.numbers(), 1.0, |_| 0.0).check(&out.read(), Data::Exact);
    });
}
