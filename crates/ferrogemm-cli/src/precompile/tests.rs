//! Calls that a user writes out by hand must need no kernel beyond a layer's list.

use std::cell::Cell;
use std::sync::Arc;

use fastrand::Rng;
use ferrogemm::internals::{
    AttentionForm, AttentionLayer, BlockDiagonalLayer, DeltaNetLayer, GappedLayer, GatedLayer,
    GatedLinear, GemmLayer, KernelSpec, LinearLayer, MoeLayer, MoeVariant, NormLayer, Operation,
    PrenormLayer, ProductKind, RecordedKernel, Recorder, RouteLayer, RouteScores,
    SharedExpertLayer,
};
use ferrogemm::{
    Activation, Attention, Causal, DType, DeltaGates, Device, DeviceSpec, Einsum, Format,
    GappedGemm, GatedDeltaNet, LatentAttention, Linear, Moe, Operand, PageTable, PagedAttention,
    PrenormGemm, Result, RmsNorm, Route, Settings, Stream, Tensor, TensorMut,
};

use super::kernels;
use super::layer::{Layer, plain_linear};
use super::matrix::usual_kind;

/// Those that checkpoints and `optimize_model` give, and none.
const FORMATS: [&str; 11] = [
    "",
    "block",
    "token",
    "row",
    "e4m3_f32_1x32",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "int4",
    "int4_g32",
    "int4_g64_f16_zp",
];
const GPUS: [&str; 4] = ["h100", "b200", "h20", "a100"];

/// Hands out tensors with no memory behind them.
#[derive(Default)]
struct Addresses(Cell<u64>);

impl Addresses {
    fn tensor(&self, dtype: DType, shape: &[usize]) -> Tensor<'static> {
        let strides = Vec::from_iter((1..=shape.len()).map(|axis| shape[axis..].iter().product()));
        self.0.set(self.0.get() + (1 << 44));
        // SAFETY: they go only to a recorder, and lie far apart.
        unsafe { Tensor::from_raw_parts(self.0.get(), dtype, Device::Cuda(0), shape, &strides) }
            .unwrap()
    }

    fn output(&self, dtype: DType, shape: &[usize]) -> TensorMut<'static> {
        // SAFETY: nothing else has this address.
        unsafe { TensorMut::assume_writable(self.tensor(dtype, shape)) }
    }

    fn weights(
        &self,
        format: Option<Format>,
        float: DType,
        batch: &[usize],
        [n, k]: [usize; 2],
    ) -> Operand<'static> {
        let stack = |dtype, shape: [usize; 2]| self.tensor(dtype, &[batch, &shape].concat());
        let Some(format) = format else { return stack(float, [n, k]).into() };
        let (values, blocks) = (format.value_shape(n, k), format.scale_shape(n, k));
        let weights =
            Operand::scaled(stack(format.element(), values), stack(format.scale(), blocks));
        match format {
            Format::NVFP4 => weights.tensor_scale(self.tensor(DType::F32, batch)),
            _ if format.has_zero_points() => weights.zero_points(stack(DType::U8, blocks)),
            _ => weights,
        }
    }
}

fn assert_covered(
    layer: Layer,
    gpu: &str,
    most: usize,
    counts: impl IntoIterator<Item = usize>,
    call: impl Fn(&Stream, usize) -> Result<()>,
) {
    assert_all_covered(&[layer], gpu, most, counts, call);
}

fn assert_all_covered(
    layers: &[Layer],
    gpu: &str,
    most: usize,
    counts: impl IntoIterator<Item = usize>,
    call: impl Fn(&Stream, usize) -> Result<()>,
) {
    let device = DeviceSpec::named(gpu).unwrap();
    let in_order = |count, turn: kernels::Turn<'_>| (0..count).try_for_each(turn);
    let listed = kernels::needed(layers, &device, &[Settings::default()], most, in_order).unwrap();
    let recorder = Arc::new(Recorder::default());
    let stream = recorder.stream(device);
    counts.into_iter().try_for_each(|m| call(&stream, m)).unwrap();
    let used = recorder.kernels();
    let missing = used.iter().filter(|kernel| !listed.contains(kernel)).map(RecordedKernel::name);
    assert!(!used.is_empty());
    assert_eq!(Vec::from_iter(missing), [""; 0], "{} on {gpu}", layers[0]);
}

fn assert_linear_covered(random: &mut Rng, name: &str, gpu: &str, most: usize) {
    let (memory, format) = (Addresses::default(), name.parse().ok());
    let float = *random.choice(&[DType::BF16, DType::F16]).unwrap();
    let bias = *random.choice(&[None, Some(float), Some(DType::F32)]).unwrap();
    let shape @ [n, k] = [64 * random.usize(8..100), 64 * random.usize(4..100)];
    let weights = memory.weights(format, float, &[], shape);
    let plain = plain_linear(usual_kind(format, float), shape);
    let layer = Layer::Linear(LinearLayer { float, bias, ..plain });
    assert_covered(layer, gpu, most, 1..=most, |stream, m| {
        let call = Linear::new(memory.tensor(float, &[m, k]), weights);
        let call = bias.map_or(call, |dtype| call.bias(memory.tensor(dtype, &[n])));
        call.run(stream, memory.output(float, &[m, n]))
    });
}

#[test]
fn linear_layers_in_every_format() {
    let random = &mut Rng::with_seed(1);
    for (name, gpu) in FORMATS.into_iter().zip(GPUS.into_iter().cycle()) {
        assert_linear_covered(random, name, gpu, 40);
    }
}

#[test]
fn linear_layers_at_counts_inside_windows() {
    let random = &mut Rng::with_seed(2);
    for (name, gpu, most) in
        [("block", "h100", 700), ("nvfp4", "h100", 1500), ("mxfp8", "b200", 2100)]
    {
        assert_linear_covered(random, name, gpu, most);
    }
}

#[test]
fn experts_in_every_format_and_variant() {
    let (random, memory) = (&mut Rng::with_seed(3), Addresses::default());
    let activations = ["swiglu_oai", "swiglu", "geglu", "geglu_tanh", "situ", "relu2"];
    for (index, name) in FORMATS.into_iter().enumerate() {
        let (format, activation) = (name.parse().ok(), activations[index % activations.len()]);
        let float = *random.choice(&[DType::BF16, DType::F16]).unwrap();
        let (local, top_k) = (random.usize(4..40), random.usize(1..5));
        let [hidden, intermediate] = [(); 2].map(|()| 128 * random.usize(2..20));
        let (is_gated, kind) = (activation != "relu2", usual_kind(format, float));
        let shared =
            SharedExpertLayer { kinds: [kind; 2], intermediate, is_weighted: random.bool() };
        // The one variant that has fused kernels gets no options.
        let mut maybe = || activation != "swiglu" && random.bool();
        let variant = MoeVariant {
            kinds: [kind; 2],
            float,
            activation,
            clamps: maybe(),
            is_interleaved: is_gated && maybe(),
            weighs_input: maybe(),
            is_transposed: format.is_none(),
            biases: [maybe().then_some(float); 2],
            shared: maybe().then_some(shared),
        };
        let (id, weight) =
            ([DType::I32, DType::I64][index % 2], [float, DType::F32][index / 2 % 2]);
        let shapes = [[(1 + usize::from(is_gated)) * intermediate, hidden], [hidden, intermediate]];
        let [gate_up, down] = shapes.map(|[n, k]| match variant.is_transposed {
            true => memory.weights(format, float, &[local], [k, n]).t(),
            false => memory.weights(format, float, &[local], [n, k]),
        });
        let sizes = MoeLayer { local, total: 2 * local, top_k, hidden, intermediate };
        let gpu = GPUS[(index + 3) % GPUS.len()];
        assert_covered(Layer::Moe(sizes, variant), gpu, 36, 1..=36, |stream, m| {
            let [ids, weights] = [id, weight].map(|dtype| memory.tensor(dtype, &[m, top_k]));
            let mut call =
                Moe::new(memory.tensor(float, &[m, hidden]), ids, weights, gate_up, down)
                    .first_expert(local)
                    .total_experts(2 * local)
                    .activation(activation.parse()?)
                    .interleaved(variant.is_interleaved)
                    .weights_on_input(variant.weighs_input);
            if variant.clamps {
                call = call.clamp(7.0);
            }
            if variant.biases[0].is_some() {
                let [first, second] = shapes.map(|[n, _]| memory.tensor(float, &[local, n]));
                call = call.gate_up_bias(first).down_bias(second);
            }
            if let Some(shared) = variant.shared {
                let [first, second] = shapes.map(|shape| memory.weights(format, float, &[], shape));
                call = call.shared_expert(first, second);
                if shared.is_weighted {
                    call = call.shared_weights(memory.tensor(float, &[m]));
                }
            }
            call.run(stream, memory.output(float, &[m, hidden]))
        });
    }
}

#[test]
fn groups_of_a_size_that_only_one_plan_suits() {
    let (kind, device) = ("row:row".parse().unwrap(), DeviceSpec::named("h100").unwrap());
    let layer = Layer::Product(GemmLayer { kind, experts: Some(256), shape: [7168, 256] });
    let (rows, settings) = (2709_usize, [Settings::default()]);
    let only_last = |count: usize, turn: kernels::Turn<'_>| turn(count - 1);
    let most = rows.next_multiple_of(64);
    let listed = kernels::needed(&[layer], &device, &settings, most, only_last).unwrap();
    let recorder = Arc::new(Recorder::default());
    layer.call(&recorder.stream(device), rows).unwrap();
    assert!(recorder.kernels().iter().all(|kernel| listed.contains(kernel)));
}

#[test]
fn routing_with_any_top_k() {
    let memory = Addresses::default();
    let layer = Layer::Route(RouteLayer {
        experts: 256,
        scores: RouteScores::Sigmoid,
        float: DType::BF16,
        has_bias: true,
        groups: [8, 4],
        group_top_k: None,
        is_chosen: false,
    });
    assert_covered(layer, "h100", 9000, [1, 2, 7, 9000], |stream, m| {
        let logits = memory.tensor([DType::BF16, DType::F32][m % 2], &[m, 256]);
        let [ids, weights] =
            [DType::I32, DType::F32].map(|dtype| memory.output(dtype, &[m, m.min(8)]));
        let call = Route::sigmoid(logits).bias(memory.tensor(DType::F32, &[256])).groups(8, 4);
        call.scale(2.5).run(stream, ids, weights)
    });
}

/// Decoding, speculation and prefill, over short and long contexts. `call` gets a seed's generator,
/// and the batch, the queries and the keys.
fn assert_attention_covered(
    forms: &[AttentionForm],
    call: impl Fn(&Stream, AttentionLayer, &mut Rng, [usize; 3]) -> Result<()>,
) {
    let random = &mut Rng::with_seed(1);
    for (&form, gpu) in forms.iter().flat_map(|form| ["h100", "a100", "l4"].map(|gpu| (form, gpu)))
    {
        let float = [DType::BF16, DType::F16][random.usize(..2)];
        let has_window = random.bool() && form != AttentionForm::Sparse;
        let layer = AttentionLayer { form, float, has_window, has_cap: random.bool() };
        assert_covered(Layer::Attention(layer), gpu, 1, 0..150, |stream, seed| {
            let random = &mut Rng::with_seed(seed as u64);
            let [batch, queries, context] = [6, 13, 17].map(|most_bits| {
                let bits = random.usize(..=most_bits);
                random.usize(1..=1 << bits)
            });
            call(stream, layer, random, [batch, queries, queries + context])
        });
    }
}

/// The three builders share these methods, but no trait.
macro_rules! with_options {
    ($layer:expr, $call:expr) => {{
        let call = if $layer.has_window { $call.window(4096) } else { $call };
        if $layer.has_cap { call.soft_cap(50.0) } else { call }
    }};
}

const HEAD_SIZES: [usize; 5] = [64, 96, 128, 192, 256];

fn value_size(head_size: usize) -> usize {
    if head_size == 192 { 128 } else { head_size }
}

impl Addresses {
    /// For pages of 64, in either form and with either type of index.
    fn page_table(&self, random: &mut Rng, batch: usize, keys: usize) -> PageTable<'static> {
        let (index, pages) = ([DType::I32, DType::I64][random.usize(..2)], keys.div_ceil(64));
        let tensor = |shape: &[usize]| self.tensor(index, shape);
        match random.bool() {
            true => PageTable::dense(tensor(&[batch, pages]), tensor(&[batch])),
            false => PageTable::csr(
                tensor(&[batch + 1]),
                tensor(&[batch * pages]),
                Some(tensor(&[batch])),
            ),
        }
    }
}

#[test]
fn attention_at_any_batch_and_length() {
    let forms = HEAD_SIZES.map(AttentionForm::Dense);
    assert_attention_covered(&forms, |stream, layer, random, [batch, queries, keys]| {
        let AttentionForm::Dense(size) = layer.form else { unreachable!() };
        let (memory, heads) = (Addresses::default(), 2 << random.usize(..5));
        let query = memory.tensor(layer.float, &[batch, heads, queries, size]);
        let [key, value] = [size, value_size(size)]
            .map(|size| memory.tensor(layer.float, &[batch, 2, keys, size]));
        let out = memory.output(layer.float, &[batch, heads, queries, value_size(size)]);
        with_options!(layer, Attention::new(query, key, value).causal(Causal::BottomRight))
            .run(stream, out)
    });
}

#[test]
fn paged_attention_over_either_cache() {
    let forms = HEAD_SIZES.map(AttentionForm::Paged);
    assert_attention_covered(&forms, |stream, layer, random, [batch, queries, keys]| {
        let AttentionForm::Paged(size) = layer.form else { unreachable!() };
        let (memory, heads) = (Addresses::default(), 2 << random.usize(..5));
        let stored = [layer.float, DType::E4M3][random.usize(..2)];
        let [key, value] =
            [size, value_size(size)].map(|size| memory.tensor(stored, &[999, 64, 2, size]));
        let tokens = batch - 1 + queries;
        let query = memory.tensor(layer.float, &[tokens, heads, size]);
        let call = PagedAttention::new(query, key, value, memory.page_table(random, batch, keys));
        let call = call.query_offsets(memory.tensor(DType::I32, &[batch + 1]));
        with_options!(layer, call)
            .run(stream, memory.output(layer.float, &[tokens, heads, value_size(size)]))
    });
}

#[test]
fn latent_attention_over_any_cache() {
    let forms = [AttentionForm::Latent, AttentionForm::Sparse].repeat(2);
    assert_attention_covered(&forms, |stream, layer, random, [batch, queries, keys]| {
        let (memory, heads) = (Addresses::default(), 8 << random.usize(..5));
        let caches = [(layer.float, 576), (DType::E4M3, 576), (DType::U8, 656)];
        let (stored, size) = caches[random.usize(..2 + usize::from(layer.float == DType::BF16))];
        let (cache, tokens) = (memory.tensor(stored, &[999, 64, size]), batch - 1 + queries);
        let query = memory.tensor(layer.float, &[tokens, heads, 576]);
        let call = if layer.form == AttentionForm::Sparse {
            LatentAttention::sparse(
                query,
                cache,
                memory.tensor(DType::I32, &[tokens, keys.min(2048)]),
                0.1,
            )
        } else {
            LatentAttention::paged(query, cache, memory.page_table(random, batch, keys), 0.1)
                .query_offsets(memory.tensor(DType::I32, &[batch + 1]))
        };
        with_options!(layer, call).run(stream, memory.output(layer.float, &[tokens, heads, 512]))
    });
}

#[test]
fn prenorm_with_any_splits() {
    let (memory, [n, k]) = (Addresses::default(), [24, 16384]);
    for gpu in GPUS {
        let layer = Layer::Prenorm(PrenormLayer { shape: [n, k] });
        assert_covered(layer, gpu, 1, [1, 2, 7, 64, 131, 9000], |stream, m| {
            let (a, b) = (memory.tensor(DType::BF16, &[m, k]), memory.tensor(DType::F32, &[n, k]));
            let splits = m.min(64);
            let [out, sums] =
                [&[splits, m, n][..], &[splits, m]].map(|shape| memory.output(DType::F32, shape));
            PrenormGemm::new(a, b.t()).num_splits(splits).run(stream, out, sums)
        });
    }
}

#[test]
fn the_projections_of_latent_and_compressed_attention() {
    let (memory, kind, shape @ [n, k]) = (Addresses::default(), ProductKind::FP8, [1024, 512]);
    let weights = |batch| memory.weights(Some(Format::FP8_BLOCK), DType::BF16, batch, shape);
    let tokens = |axes: &[usize]| {
        let [values, scales] = [k, k / 128].map(|size| [axes, &[size]].concat());
        Operand::scaled(memory.tensor(DType::E4M3, &values), memory.tensor(DType::F32, &scales))
    };
    for gpu in ["h100", "b200"] {
        let head_splits = [128, 64, 128];
        let gapped = Layer::Gapped(GappedLayer { kind, shape, head_splits });
        assert_covered(gapped, gpu, 70, 1..=70, |stream, m| {
            let call = GappedGemm::new(tokens(&[m]), weights(&[]).t(), head_splits);
            call.run(stream, memory.output(DType::BF16, &[m, n + n / 4]))
        });
        let batched = Layer::BlockDiagonal(BlockDiagonalLayer { kind, blocks: 8, shape });
        assert_covered(batched, gpu, 70, 1..=70, |stream, m| {
            let call = Einsum::new("bhr,hdr->bhd", tokens(&[m, 8]), weights(&[8]))?;
            call.run(stream, memory.output(DType::BF16, &[m, 8, n]))
        });
    }
}

#[test]
fn gated_mlps_of_any_tokens() {
    let (memory, float, shape @ [n, k]) = (Addresses::default(), DType::BF16, [1024, 3072]);
    for format in [Format::FP8_BLOCK, Format::NVFP4].map(Some) {
        let down =
            LinearLayer { bias: Some(float), ..plain_linear(usual_kind(format, float), shape) };
        let gated = Layer::Gated(GatedLayer { down, activation: "swiglu", clamps: false });
        let weights = memory.weights(format, float, &[], shape);
        assert_all_covered(&[gated, Layer::Linear(down)], GPUS[0], 70, 1..=70, |stream, m| {
            let [gate, up] = memory.tensor(float, &[m, 2 * k]).halves().unwrap();
            let linear = Linear::new(gate, weights).bias(memory.tensor(float, &[n]));
            GatedLinear { linear, up, activation: Activation::SwiGlu, limit: None }
                .dispatch(stream, [memory.output(float, &[m, n])])
        });
    }
}

#[test]
fn norms_of_any_rows() {
    let (memory, float) = (Addresses::default(), DType::BF16);
    for width in [128, 5120] {
        assert_covered(
            Layer::Norm(NormLayer { width, float }),
            GPUS[0],
            1,
            [1, 7, 9000],
            |stream, m| {
                let (x, weight) =
                    (memory.tensor(float, &[m, 3, width]), memory.tensor(float, &[width]));
                RmsNorm::new(x, weight, 1e-5).run(stream, memory.output(float, &[m, 3, width]))
            },
        );
    }
}

#[test]
fn the_delta_net_at_any_batch_and_length() {
    let (memory, float, size) = (Addresses::default(), DType::BF16, 128);
    for gpu in GPUS {
        let layer = Layer::DeltaNet(DeltaNetLayer { size, float });
        assert_covered(layer, gpu, 1, 0..48, |stream, index| {
            let (batch, heads) = ([1, 2, 9, 300][index % 4], [2, 8, 32][index / 16]);
            let tokens = [1, 3, 200, 30_000][index / 4 % 4];
            let (keys, values) = ([batch, tokens, heads / 2, size], [batch, tokens, heads, size]);
            let [query, key, value] = [keys, keys, values].map(|it| memory.tensor(float, &it));
            let [g, beta] = [DType::F32, float].map(|dtype| memory.tensor(dtype, &values[..3]));
            let states = memory.output(DType::F32, &[batch, heads, size, size]);
            GatedDeltaNet::new(query, key, value, DeltaGates::Ready { g, beta }).run(
                stream,
                memory.output(float, &values),
                states,
            )
        });
    }
}

#[test]
fn key_lengths_ask_for_no_other_attention_kernel() {
    let memory = Addresses::default();
    for (gpu, queries) in GPUS.into_iter().flat_map(|gpu| [1, 32, 300, 9000].map(|m| (gpu, m))) {
        let kernels = |keys: usize| {
            let recorder = Arc::new(Recorder::default());
            let stream = recorder.stream(DeviceSpec::named(gpu).unwrap());
            let [query, key] = [queries, keys].map(|m| memory.tensor(DType::F16, &[2, m, 64]));
            let out = memory.output(DType::F16, query.shape());
            Attention::new(query, key, key).run(&stream, out).unwrap();
            Vec::from_iter(recorder.kernels().iter().map(RecordedKernel::name))
        };
        for keys in [0, 2047, 2048, 100_000] {
            assert_eq!(kernels(keys), kernels(1), "{queries} queries, {keys} keys, on {gpu}");
        }
    }
}
