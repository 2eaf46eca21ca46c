//! The linear layer, which quantizes its activations into scratch memory.

use std::sync::Arc;

use ferrogemm::DType::{BF16, E4M3, E8M0, F16, F32, U8};
use ferrogemm::internals::{KernelPath, KernelSpec, Recorder};
use ferrogemm::{
    Block, DType, Device, DeviceSpec, Gemm, Linear, Operand, Quantize, ScaleRule, TensorMut,
};

use ferrogemm_suite::oracle::{self, Expected};
use ferrogemm_suite::{
    Array, Coded, Data, Factor, Format, Kind, Layout, Placed, PlacedFactor, Rng, Scaling, Target,
    Test, forcing, tests,
};

use crate::kernels::assert_compiles_cleanly;

pub fn tests() -> Vec<Test> {
    tests![Kind::ALL => multiplies_the_quantized_activations, takes_microscaled_weights,
            a_kept_input_gives_the_same_bits;
        Kind::KERNELS => few_tokens_have_the_bits_of_their_steps, a_wide_mxfp8_layer_has_the_bits_of_its_steps;
        &[Kind::Cpu] => takes_two_launches_at_most, keeps_exactly_the_inputs_that_take_a_launch]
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

/// Hopper's GEMM quantizes them itself. Under one tiling, the sums have the same order either way.
fn few_tokens_have_the_bits_of_their_steps(target: &Target) {
    let cases = [
        (BF16, [1, 136, 1296], Scaling::Block, "64x8_swapped_compact"),
        (F16, [13, 264, 1040], Scaling::Row, "128x16_swapped"),
        (BF16, [16, 56, 2192], Scaling::Token, "64x16_split3_swapped"),
        (F32, [15, 120, 2064], Scaling::Block, "64x8_swapped_tail"),
        // This one cannot, so a pass comes first.
        (BF16, [5, 136, 272], Scaling::Block, "64x64"),
    ];
    target.each(cases, |target, &(dtype, [m, n, k], scaling, tiling)| {
        let is_hopper = target.path() == Some(KernelPath::Hopper);
        let (stream, rng) =
            (&forcing(&target.stream, is_hopper.then_some(tiling)), &mut Rng::with_seed(0));
        let mut x = Array::random(dtype, &[m, k], Data::Gaussian, rng);
        x.values[..128].fill(0.0);
        for (token, value) in [(2, f64::NAN), (4, f64::NEG_INFINITY)] {
            x.values.get_mut(token * k + 200).into_iter().for_each(|place| *place = value);
        }
        let x = Placed::input(stream, &x, Layout::PADDED_ROWS);
        let weight = Factor::random(E4M3, &[n, k], scaling, Data::Gaussian, rng);
        let weight = PlacedFactor::new(stream, &weight, Layout::ROWS, Layout::ROWS);

        let blank = |dtype, cols| Placed::blank(stream, dtype, &[m, cols], Layout::ROWS);
        let [mut values, mut scales, mut expected, mut found] =
            [blank(E4M3, k), blank(F32, k.div_ceil(128)), blank(F32, n), blank(F32, n)];
        Quantize::new(x.tensor(), Block::PerToken)
            .run(stream, values.tensor_mut(), scales.tensor_mut())
            .unwrap();
        let quantized = Operand::scaled(values.tensor(), scales.tensor());
        Gemm::new(quantized, weight.operand().t()).run(stream, expected.tensor_mut()).unwrap();
        Linear::new(x.tensor(), weight.operand()).run(stream, found.tensor_mut()).unwrap();
        found.read().assert_equals(&expected.read());
    });
}

/// Cards without MX arithmetic prepare both of its operands in one kernel.
fn a_wide_mxfp8_layer_has_the_bits_of_its_steps(target: &Target) {
    let (stream, rng, [m, n, k]) = (&target.stream, &mut Rng::with_seed(0), [515, 520, 40]);
    let mut x = Array::random(BF16, &[m, k], Data::Gaussian, rng);
    x.values[..32].fill(0.0);
    x.values[k..2 * k].iter_mut().for_each(|value| *value *= 2_f64.powi(-120));
    x.values[2 * k + 35] = f64::INFINITY;
    let x = Placed::input(stream, &x, Layout::PADDED_ROWS);
    let weight = Coded::random(Format::MXFP8, &[n, k], rng).place(stream, [Layout::ROWS; 2]);
    let bias = Placed::input(stream, &Array::random(F16, &[n], Data::Exact, rng), Layout::ROWS);

    let blank = |dtype, cols| Placed::blank(stream, dtype, &[m, cols], Layout::ROWS);
    let [mut values, mut scales, mut expected, mut found] =
        [blank(E4M3, k), blank(E8M0, 2), blank(F32, n), blank(F32, n)];
    let quantize = Quantize::new(x.tensor(), Block::Mx).scale_rule(ScaleRule::Ceil);
    quantize.run(stream, values.tensor_mut(), scales.tensor_mut()).unwrap();
    let gemm = Gemm::new(Operand::scaled(values.tensor(), scales.tensor()), weight.operand().t());
    gemm.bias(bias.tensor()).run(stream, expected.tensor_mut()).unwrap();
    let linear = Linear::new(x.tensor(), weight.operand()).bias(bias.tensor());
    linear.run(stream, found.tensor_mut()).unwrap();
    found.read().assert_equals(&expected.read());
}

fn takes_two_launches_at_most(target: &Target) {
    let formats = [Format::new(E4M3, F32, [128, 128]), Format::MXFP8, Format::MXFP4, Format::NVFP4];
    let cases = formats.into_iter().flat_map(|format| [1, 100, 4096].map(|m| (format, m)));
    target.each(cases, |_, &(format, m)| {
        let ([n, k], (scale_type, [height, width])) = ([1024, 4096], format.scales.unwrap());
        let values = anywhere(1, format.values, &[n, if format.values == U8 { k / 2 } else { k }]);
        let scales = anywhere(2, scale_type, &[n / height, k / width]);
        let (x, bias) = (anywhere(3, BF16, &[m, k]), anywhere(4, BF16, &[n]));
        let weight = Operand::scaled(values.as_tensor(), scales.as_tensor());
        let linear = Linear::new(x.as_tensor(), weight).bias(bias.as_tensor());
        for card in ["h100", "b200"] {
            let recorder = Arc::<Recorder>::default();
            let stream = recorder.stream(DeviceSpec::named(card).unwrap());
            linear.run(&stream, anywhere(5, BF16, &[m, n])).unwrap();
            let kernels = recorder.kernels();
            let names: Vec<_> = kernels.iter().map(KernelSpec::name).collect();
            let quantizes_itself = (card, m, scale_type) == ("h100", 1, F32);
            assert!(
                (1..=if quantizes_itself { 1 } else { 2 }).contains(&names.len()),
                "{card}: {names:?}"
            );
            for kernel in kernels.iter().filter(|kernel| kernel.name().contains("dequantize")) {
                assert_compiles_cleanly(kernel);
            }
        }
    });
}

/// The second step finds its input kept, and the later ones find another.
fn a_kept_input_gives_the_same_bits(target: &Target) {
    let (stream, rng, [m, k]) = (&target.stream, &mut Rng::with_seed(0), [19, 200]);
    let inputs = [(); 2].map(|()| Array::random(BF16, &[m, k], Data::Gaussian, rng));
    let inputs = inputs.map(|x| Placed::input(stream, &x, Layout::ROWS));
    let mut kept = None;
    for (input, n) in [(0, 144), (0, 48), (1, 48), (0, 48)] {
        let weight = Factor::random(E4M3, &[n, k], Scaling::Block, Data::Gaussian, rng);
        let weight = PlacedFactor::new(stream, &weight, Layout::PADDED_ROWS, Layout::ROWS);
        let linear = Linear::new(inputs[input].tensor(), weight.operand());
        let [mut alone, mut shared] =
            [(); 2].map(|()| Placed::blank(stream, F32, &[m, n], Layout::ROWS));
        linear.run(stream, alone.tensor_mut()).unwrap();
        linear.run_sharing(stream, shared.tensor_mut(), &mut kept).unwrap();
        assert!(kept.is_some());
        assert_eq!(shared.read().values, alone.read().values);
    }
}

/// And it needs no kernel that precompiling a plain layer would miss.
fn keeps_exactly_the_inputs_that_take_a_launch(target: &Target) {
    let cards = ["a100", "h100", "b200"];
    let cases = cards.into_iter().flat_map(|card| [1, 16, 17, 32, 65, 4096].map(|m| (card, m)));
    target.each(cases, |_, &(card, m)| {
        let [n, k] = [1024, 4096];
        let (values, scales) = (anywhere(1, E4M3, &[n, k]), anywhere(2, F32, &[n / 128, k / 128]));
        let x = anywhere(3, BF16, &[m, k]);
        let weight = Operand::scaled(values.as_tensor(), scales.as_tensor());
        let (linear, mut kept) = (Linear::new(x.as_tensor(), weight), None);
        let [alone, shared] = [(); 2].map(|()| Arc::<Recorder>::default());
        let spec = DeviceSpec::named(card).unwrap();
        linear.run(&alone.stream(spec.clone()), anywhere(4, BF16, &[m, n])).unwrap();
        linear.run_sharing(&shared.stream(spec), anywhere(4, BF16, &[m, n]), &mut kept).unwrap();
        assert_eq!(shared.kernels(), alone.kernels());
        assert_eq!(kept.is_some(), alone.kernels().len() > 1);
    });
}

/// A row-major view for a recorder.
fn anywhere(slot: u64, dtype: DType, shape: &[usize]) -> TensorMut<'static> {
    let strides = &[shape[shape.len() - 1], 1][2 - shape.len()..];
    // SAFETY: a recorder touches no memory.
    unsafe { TensorMut::from_raw_parts(slot << 32, dtype, Device::Cuda(0), shape, strides) }
        .unwrap()
}
