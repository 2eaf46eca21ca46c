//! The mixture-of-experts layer in every weight format, and the variants that models have.

use ferrogemm::DType::{BF16, E4M3, E8M0, F16, F32, I32, I64};
use ferrogemm::{Activation, Moe, Route, Stream, TensorMut};
use ferrogemm_suite::{
    Array, Data, Format, Kind, Layout, Placed, Rng, Target, Test, forcing, tests,
};

use crate::faults::{assert_blames, assert_lacks_kernel};
use crate::moe_model::{BLOCK_FP8, Model};
use crate::settings::{assert_invariant, batches, head};

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        Kind::ALL => models, weight_formats, activations, odd_sizes_and_strides,
            block_fp8_keeps_its_chains, empty_parts, nan_stays_in_its_expert_and_token,
            results_repeat, layers_are_invariant;
        &[Kind::Sim] => on_blackwell, on_the_portable_path;
        &[Kind::Cpu] => bad_variants_are_refused;
        &[Kind::Cpu, Kind::Gpu] => the_widths_of_gpt_oss;
        &[Kind::Gpu] => many_tokens;
    ];
    let captures = tests![&[Kind::Gpu] => a_graph_follows_new_routing];
    tests.extend(captures.into_iter().map(|test| Test { alone: true, ..test }));
    tests
}

/// As in gpt-oss, neither is a multiple of 128.
const SIZES: [usize; 2] = [320, 192];
const TOKEN: Option<ferrogemm::Format> = Some(ferrogemm::Format::FP8_TOKEN);
const MXFP8: Option<ferrogemm::Format> = Some(ferrogemm::Format::MXFP8);

fn gpt_oss() -> Model {
    Model {
        activation: Activation::SwiGluOai,
        limit: Some(3.0),
        interleaved: true,
        biases: [Some(BF16); 2],
        types: [BF16, I64, BF16],
        ..Model::new(Format::MXFP4, SIZES)
    }
}

/// Its shared expert is block FP8 with E8M0 scales.
fn deepseek_v4() -> Model {
    let shared = Some((128, Format::new(E4M3, E8M0, [128, 128]), None));
    Model {
        limit: Some(3.0),
        activation_format: TOKEN,
        shared,
        ..Model::new(Format::MXFP4, [256, 128])
    }
}

fn nemotron() -> Model {
    let shared = Some((272, Format::BF16, None));
    Model { activation: Activation::Relu2, shared, ..Model::new(Format::NVFP4, [320, 144]) }
}

fn llama_4() -> Model {
    let (by_row, shared) =
        (Format::new(E4M3, F32, [1, usize::MAX]), Some((272, Format::BF16, None)));
    Model { top_k: 1, weights_on_input: true, shared, ..Model::new(by_row, SIZES) }
}

fn models(target: &Target) {
    target.each([gpt_oss(), deepseek_v4(), nemotron(), llama_4()], Model::check);
}

fn the_widths_of_gpt_oss(target: &Target) {
    let sizes = [[2880, 64], [64, 2880]];
    let models = sizes.map(|[hidden, intermediate]| Model { hidden, intermediate, ..gpt_oss() });
    target.each(models, Model::check);
}

/// Experts with several tiles, and more slots than the gather sorts.
fn many_tokens(target: &Target) {
    let mxfp8 = Model::new(Format::MXFP8, SIZES);
    let models = [gpt_oss(), deepseek_v4(), nemotron(), llama_4(), mxfp8];
    target.each(models.map(|model| Model { tokens: 1100, ..model }), Model::check);
}

fn weight_formats(target: &Target) {
    let of = |format| Model::new(format, SIZES);
    let models = [
        of(Format::BF16),
        of(Format::int4(BF16, 32, true)),
        Model { activation_format: Some(ferrogemm::Format::FP8_TOKEN), ..of(Format::MXFP4) },
        Model { types: [F32, I32, F32], ..of(Format::MXFP8) },
        Model { types: [F16, I32, F32], ..of(Format::NVFP4) },
        Model { activation_format: MXFP8, ..of(Format::MXFP4) },
        // Only the first product takes the tokens' own format.
        Model { types: [E4M3, I32, F32], ..of(Format::MXFP4) },
        Model { formats: [BLOCK_FP8, Format::BF16], ..of(BLOCK_FP8) },
    ];
    target.each(models, Model::check);
}

fn activations(target: &Target) {
    let situ = Activation::Situ { gate_beta: 1.5, up_beta: 2.5 };
    let all = [
        Activation::SwiGlu,
        Activation::SwiGluOai,
        Activation::GeGlu,
        Activation::GeGluTanh,
        Activation::Relu2,
        situ,
    ];
    target.each(all, |target, &activation| {
        let layer = Model { activation, ..Model::new(Format::F16, [64, 136]) }.generate();
        layer.check_closely(&layer.place(&target.stream).run());
    });
}

fn odd_sizes_and_strides(target: &Target) {
    let all_parts = Model {
        up_first: true,
        interleaved: true,
        weights_on_input: true,
        biases: [Some(F32), Some(F16)],
        shared: Some((37, BLOCK_FP8, Some(BF16))),
        layout: Layout::SPACED,
        ..Model::new(Format::BF16, [103, 77])
    };
    let halves = Model { interleaved: false, layout: Layout::ODD_OFFSET, ..gpt_oss() };
    let widest = Model { tokens: 2, top_k: 31, ..all_parts };
    target.each([all_parts, halves, widest], Model::check);
}

/// A second bias and a shared expert leave the first product free to activate.
fn block_fp8_keeps_its_chains(target: &Target) {
    let model = Model {
        biases: [None, Some(F32)],
        shared: Some((128, BLOCK_FP8, Some(F32))),
        ..Model::new(BLOCK_FP8, [256, 256])
    };
    let fp8_tokens = Model { types: [E4M3, I32, F32], ..model };
    let chains = [("short", model), ("fused", fp8_tokens), ("gathering", model)];
    target.each(chains, |target, (chain, model)| {
        let layer = model.generate();
        layer.check(&layer.place(&forcing(&target.stream, Some(chain))).run());
    });
}

fn empty_parts(target: &Target) {
    let shared = |size| Some((size, Format::BF16, None));
    let model =
        Model { biases: [Some(BF16); 2], shared: shared(64), ..Model::new(Format::BF16, [64, 64]) };
    let models = [
        Model { tokens: 0, ..model },
        Model { top_k: 0, ..model },
        Model { experts: 0, ..model },
        Model { intermediate: 0, ..model },
        Model { shared: shared(0), ..model },
    ];
    target.each(models, Model::check);
}

fn nan_stays_in_its_expert_and_token(target: &Target) {
    target.each([gpt_oss(), nemotron(), llama_4()], |target, model| {
        let mut layer = model.generate();
        // No token takes the first expert, and the first token has a local one.
        layer.ids.values[0] = 2.0;
        for (id, weight) in layer.ids.values.iter_mut().zip(&mut layer.weights.values) {
            if *id <= 1.0 {
                (*id, *weight) = (0.0, f64::NAN);
            }
        }
        let scales = layer.routed.iter_mut().map(|weights| &mut weights.scales);
        for array in scales.chain(&mut layer.biases).flatten() {
            let len = array.values.len() / model.experts;
            array.values[..len].fill(f64::NAN);
        }
        layer.x.values.values[200] = f64::NAN;
        let found = layer.place(&target.stream).run();
        layer.check(&found);
        assert_eq!(found.values.iter().filter(|value| value.is_nan()).count(), model.hidden);
    });
}

/// The order of an expert's rows may change from run to run.
fn results_repeat(target: &Target) {
    let (runs, tokens) = if target.kind == Kind::Gpu { (30, 600) } else { (1, 7) };
    target.each([gpt_oss(), deepseek_v4(), nemotron()], |target, &model| {
        let placed = Model { tokens, ..model }.generate().place(&target.stream);
        let first = placed.run();
        (0..runs).for_each(|_| placed.run().assert_equals(&first));
    });
}

fn layers_are_invariant(target: &Target) {
    let models = [Model { shared: Some((64, Format::BF16, None)), ..gpt_oss() }, deepseek_v4()];
    // Each model takes a dozen kernels.
    let count = if target.kind == Kind::Sim { 1 } else { models.len() };
    target.each(&models[..count], |target, &&model| {
        let mut layer = Model { tokens: batches(target)[4], top_k: 2, ..model }.generate();
        layer.ids.values[..2].copy_from_slice(&[3.0, 1.0]);
        let placed = layer.place(&target.stream);
        assert_invariant(target, model.hidden, |stream: &Stream, m, out: TensorMut<'_>| {
            let [x, ids, weights] =
                [&placed.x.values, &placed.ids, &placed.weights].map(|all| head(all.tensor(), m));
            let [gate_up, down] = &placed.routed;
            placed
                .with_options(Moe::new(x, ids, weights, gate_up.operand(), down.operand()))
                .run(stream, out)
        });
    });
}

/// With MXFP8 activations, the tensor cores take both operands as they are.
fn on_blackwell(_: &Target) {
    let hardware_fp4 = Model { activation_format: MXFP8, shared: None, ..deepseek_v4() };
    let models = [gpt_oss(), hardware_fp4, Model::new(Format::MXFP8, SIZES)];
    Target::simulating("b200", 0).each(models, Model::check);
}

fn on_the_portable_path(_: &Target) {
    Target::simulating("a100", 0).each([gpt_oss(), deepseek_v4()], Model::check);
}

fn a_graph_follows_new_routing(target: &Target) {
    let stream = &target.stream;
    for model in [gpt_oss(), Model { tokens: 400, ..deepseek_v4() }, llama_4()] {
        let mut layer = Model { types: [BF16, I32, F32], ..model }.generate();
        let mut placed = layer.place(stream);
        placed.ids = Placed::output(stream, &layer.ids, Layout::ROWS);
        placed.weights = Placed::output(stream, &layer.weights, Layout::ROWS);
        let mut out = placed.new_output();
        let mut graph =
            stream.capture(|stream| placed.moe().run(stream, out.tensor_mut())).unwrap();
        for seed in 1..3 {
            let shape = [model.tokens, model.experts + 2];
            let logits = Array::random(F32, &shape, Data::Gaussian, &mut Rng::with_seed(seed));
            let logits = Placed::input(stream, &logits, Layout::ROWS);
            let route = Route::softmax(logits.tensor());
            route.run(stream, placed.ids.tensor_mut(), placed.weights.tensor_mut()).unwrap();
            graph.replay().unwrap();
            (layer.ids, layer.weights) = (placed.ids.read(), placed.weights.read());
            layer.check(&out.read());
        }
    }
}

fn bad_variants_are_refused(target: &Target) {
    let (stream, layer) = (&target.stream, gpt_oss().generate());
    let (placed, [hidden, intermediate]) = (layer.place(stream), SIZES);
    let blank = |dtype, shape: &[usize]| Placed::blank(stream, dtype, shape, Layout::ROWS);
    let (moe, [gate_up, down]) =
        (placed.moe(), placed.routed.each_ref().map(|weights| weights.operand()));
    let [first_bias, second_bias] =
        placed.biases.each_ref().map(|bias| bias.as_ref().unwrap().tensor());
    let shared = [blank(BF16, &[16, hidden]), blank(BF16, &[hidden, 8]), blank(F16, &[16, hidden])];
    let [shared_gate_up, shared_down, other_floats] = shared.each_ref().map(Placed::tensor);
    let (vector, slots) = (blank(F32, &[7]), [blank(I32, &[7, 32]), blank(F32, &[7, 32])]);
    let (x, ids, weights) =
        (placed.x.values.tensor(), placed.ids.tensor(), placed.weights.tensor());
    let with_shared = moe.shared_expert(shared_gate_up, shared_down);
    let widest = Moe::new(x, slots[0].tensor(), slots[1].tensor(), gate_up, down);
    let invalid = [
        ("gate_up_bias", moe.gate_up_bias(second_bias)),
        ("down_bias", moe.down_bias(first_bias)),
        ("down_bias", moe.down_bias(ids)),
        ("interleaved", moe.activation(Activation::Relu2)),
        ("down", moe.interleaved(false).activation(Activation::Relu2)),
        ("situ_betas", moe.activation(Activation::Situ { gate_beta: 4.0, up_beta: 0.0 })),
        ("shared_gate_up", moe.shared_expert(gate_up, down)),
        ("shared_down", moe.shared_expert(shared_gate_up, shared_gate_up)),
        ("tokens", moe.shared_expert(other_floats, shared_down)),
        ("shared_weights", moe.shared_weights(vector.tensor())),
        ("shared_weights", with_shared.shared_weights(weights)),
        ("ids", widest.shared_expert(shared_gate_up, shared_down)),
    ];
    let (plain, wide_tokens) = (blank(BF16, &[3, hidden, intermediate]), blank(F32, &[7, hidden]));
    let half_plain = Moe::new(x, ids, weights, gate_up, plain.tensor().into());
    let unsupported = [
        ("activation_format", moe.activation_format(ferrogemm::Format::NVFP4)),
        ("down", half_plain.activation_format(ferrogemm::Format::FP8_TOKEN)),
        ("tokens", Moe::new(wide_tokens.tensor(), ids, weights, gate_up, down)),
    ];
    let mut out = placed.new_output();
    invalid.iter().for_each(|(name, moe)| assert_blames(moe.run(stream, out.tensor_mut()), name));
    for (name, moe) in unsupported {
        assert_lacks_kernel(moe.run(stream, out.tensor_mut()), name);
    }
    assert_lacks_kernel("reglu".parse::<Activation>().map(drop), "activation");
    out.read().assert_equals(&out.initial);
    layer.check(&placed.run());
}
