//! Well-formed calls on views that programs seldom make: empty, broadcast, overlapping or vast,
//! with wild strides along the axes that are never stepped, and with any integers as groups.

use std::sync::Arc;

use ferrogemm::DType::{BF16, E4M3, F32, I32};
use ferrogemm::internals::Recorder;
use ferrogemm::{
    Activate, Activation, Attention, Block, Buffer, Causal, DType, DeltaGates, Dequantize,
    DeviceSpec, Einsum, Element, Embedding, Error, GappedGemm, GatedDeltaNet, Gemm, GroupedGemm,
    KGroupedGemm, KGroups, LatentAttention, Moe, Operand, PageTable, PagedAttention, PrenormGemm,
    Quantize, Result, RmsNorm, Rope, Route, RowGroups, Sampler, Stream, Tensor, TensorMut, bf16,
};
use ferrogemm_sim::Simulator;
use ferrogemm_suite::{Kind, Rng, Target, Test, tests};

pub fn tests() -> Vec<Test> {
    tests![
        &[Kind::Cpu] => layout_changes_no_result, vast_calls_are_planned_or_refused, an_older_gpu_is_unsupported;
        Kind::KERNELS => kernels_agree_with_the_cpu;
    ]
}

const SMALL: &[usize] = &[0, 1, 1, 2, 3, 16, 130];
const VAST: &[usize] = &[0, 1, 1, 3, 128, 4099, 1 << 16, 1 << 24, (1 << 31) - (1 << 16)];
const WILD_STRIDES: [usize; 4] = [0, 7, 1 << 62, usize::MAX];
const INTEGERS: [i32; 10] = [0, 0, 1, 1, 2, 3, 129, -1, i32::MAX, i32::MIN];
/// More elements than any GPU holds.
const MOST_ELEMENTS: usize = 1 << 38;

trait Memory {
    fn whole(&self) -> Tensor<'_>;
    fn read(&self, stream: &Stream) -> Vec<f32>;
}

impl<T: Element> Memory for (Buffer<T>, fn(T) -> f32) {
    fn whole(&self) -> Tensor<'_> {
        self.0.tensor(&[self.0.len()]).unwrap()
    }

    fn read(&self, stream: &Stream) -> Vec<f32> {
        stream.download(&self.0).unwrap().into_iter().map(self.1).collect()
    }
}

/// Draws one call's arguments. The same seed gives the same values under any `layout_seed`.
struct Draw<'s> {
    stream: &'s Stream,
    is_vast: bool,
    rng: Rng,
    layouts: Rng,
    /// Has an entry for each view, unless they are vast.
    memories: Vec<Box<dyn Memory>>,
    /// Each output's memory, and where its elements lie there.
    outputs: Vec<(usize, Vec<usize>)>,
    next_address: u64,
    /// Whether the next view's rows are contiguous and aligned.
    is_cache: bool,
}

fn places(shape: &[usize], strides: &[usize], offset: usize) -> Vec<usize> {
    if shape.contains(&0) {
        return Vec::new();
    }
    shape.iter().zip(strides).fold(vec![offset], |starts, (&size, &stride)| {
        starts.iter().flat_map(|start| (0..size).map(move |index| start + index * stride)).collect()
    })
}

impl<'s> Draw<'s> {
    fn new(stream: &'s Stream, is_vast: bool, seed: u64, layout_seed: u64) -> Self {
        let [rng, layouts] = [seed, !layout_seed].map(Rng::with_seed);
        let (memories, outputs) = (Vec::new(), Vec::new());
        Self { stream, is_vast, rng, layouts, memories, outputs, next_address: 0, is_cache: false }
    }

    fn sizes<const COUNT: usize>(&mut self) -> [usize; COUNT] {
        let sizes = if self.is_vast { VAST } else { SMALL };
        std::array::from_fn(|_| *self.rng.choice(sizes).unwrap())
    }

    fn count(&mut self) -> usize {
        self.rng.usize(0..4)
    }

    /// `None` if no device has room for it. The view must not outlive `self`.
    fn view(&mut self, dtype: DType, shape: &[usize], is_output: bool) -> Option<Tensor<'s>> {
        let is_empty = shape.contains(&0);
        let mut repeats: Vec<_> =
            shape.iter().map(|_| !is_output && self.rng.u8(..5) == 0).collect();
        let mut order: Vec<_> = (0..shape.len()).collect();
        self.layouts.shuffle(&mut order);
        let is_cache = std::mem::take(&mut self.is_cache);
        if is_cache {
            order.sort_by_key(|axis| axis + 1 != shape.len());
            repeats[shape.len() - 1] = false;
        }
        let (mut strides, mut span) = (vec![0; shape.len()], usize::from(!is_empty));
        for axis in order {
            if is_empty || shape[axis] == 1 {
                strides[axis] = self.layouts.choice(WILD_STRIDES).unwrap();
            } else if !repeats[axis] {
                let alignment = if span == 1 { [1, 1, 1, 2] } else { [1, 16, 16, 16] };
                let alignment = if is_cache { 1 } else { self.layouts.choice(alignment).unwrap() };
                strides[axis] = span.next_multiple_of(alignment);
                span += strides[axis].checked_mul(shape[axis] - 1)?.min(MOST_ELEMENTS);
            }
        }
        let offset = usize::from(!is_cache && self.layouts.u8(..4) == 0);
        if self.is_vast {
            self.next_address += 1 << 44;
            let address = self.next_address + (offset * dtype.size()) as u64;
            // SAFETY: a recorder touches no memory.
            return (span <= MOST_ELEMENTS).then(|| unsafe {
                Tensor::from_raw_parts(address, dtype, self.stream.device(), shape, &strides)
                    .unwrap()
            });
        }

        let places = places(shape, &strides, offset);
        let mut values = vec![0; offset + span];
        for &place in &places {
            values[place] = match dtype {
                I32 => self.rng.choice(INTEGERS).unwrap(),
                F32 => self.rng.i32(1..3),
                _ => self.rng.i32(-2..3),
            };
        }
        let memory = match dtype {
            E4M3 => self.upload(&values, |v| ferrogemm::E4M3::from_f32(v as f32), |v| v.to_f32()),
            BF16 => self.upload(&values, |v| bf16::from_f32(v as f32), bf16::to_f32),
            F32 => self.upload(&values, |v| v as f32, |v| v),
            DType::I64 => self.upload(&values, i64::from, |v| v as f32),
            _ => self.upload(&values, |v| v, |v| v as f32),
        };
        let view = memory.whole().as_strided(offset, shape, &strides).unwrap();
        // SAFETY: the memory stays where it is for as long as `self` lives.
        let view = unsafe { std::mem::transmute::<Tensor<'_>, Tensor<'s>>(view) };
        if is_output {
            self.outputs.push((self.memories.len(), places));
        }
        self.memories.push(memory);
        Some(view)
    }

    fn upload<T: Element>(
        &self,
        values: &[i32],
        narrow: fn(i32) -> T,
        widen: fn(T) -> f32,
    ) -> Box<dyn Memory> {
        let values: Vec<_> = values.iter().copied().map(narrow).collect();
        Box::new((self.stream.upload(&values).unwrap(), widen))
    }

    fn input(&mut self, dtype: DType, shape: &[usize]) -> Option<Tensor<'s>> {
        self.view(dtype, shape, false)
    }

    fn cache(&mut self, shape: &[usize]) -> Option<Tensor<'s>> {
        self.is_cache = true;
        self.input(BF16, shape)
    }

    fn output(&mut self, dtype: DType, shape: &[usize]) -> Option<TensorMut<'s>> {
        // SAFETY: the memory is this view's alone.
        self.view(dtype, shape, true).map(|view| unsafe { TensorMut::assume_writable(view) })
    }

    /// Its last axis is K, and `span` rows share a scale.
    fn operand(&mut self, dtype: DType, shape: &[usize], span: usize) -> Option<Operand<'s>> {
        let values = self.input(dtype, shape)?;
        if dtype != E4M3 {
            return Some(values.into());
        }
        let (batch, [rows, k]) = shape.split_last_chunk().unwrap();
        let blocks = [batch, &[rows.div_ceil(span), k.div_ceil(128)]].concat();
        Some(Operand::scaled(values, self.input(F32, &blocks)?))
    }

    fn dtype(&mut self) -> DType {
        self.rng.choice([E4M3, BF16]).unwrap()
    }

    fn results(&self) -> Vec<f32> {
        let read = |(memory, places): &(usize, Vec<usize>)| {
            let values = self.memories[*memory].read(self.stream);
            places.iter().map(|&place| values[place]).collect::<Vec<_>>()
        };
        self.outputs.iter().flat_map(read).collect()
    }
}

type Call = fn(&mut Draw<'_>) -> Option<Result<()>>;

/// With how far results may differ, relative to the largest.
const CALLS: &[(&str, Call, f32)] = &[
    ("gemm", gemm, 0.0),
    ("grouped", grouped, 0.0),
    ("k_grouped", k_grouped, 0.0),
    ("einsum", einsum, 0.0),
    ("gapped", gapped, 0.0),
    ("prenorm", prenorm, 0.0),
    ("quantize", quantize, 0.0),
    ("dequantize", dequantize, 0.0),
    ("rms_norm", rms_norm, 1e-6),
    ("activate", activate, 1e-5),
    ("delta_net", delta_net, 0.02),
    ("route", route, 1e-6),
    ("sample", sample, 0.0),
    ("moe", moe, 0.1),
    ("attention", attention, 0.02),
    ("paged_attention", paged_attention, 0.02),
    ("sparse_attention", sparse_attention, 0.02),
    ("rope", rope, 1e-6),
    ("embedding", embedding, 0.0),
];

fn gemm(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (batch, [m, n, k], dtype) = (draw.count(), draw.sizes(), draw.dtype());
    let (a, b) =
        (draw.operand(dtype, &[batch, m, k], 1)?, draw.operand(dtype, &[batch, n, k], 128)?);
    let gemm = Gemm::new(a, b.t()).c(draw.input(F32, &[batch, m, n])?).bias(draw.input(F32, &[n])?);
    Some(gemm.run(draw.stream, draw.output(F32, &[batch, m, n])?))
}

fn grouped(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (count, [m, n, k, step, zeros], dtype) = (draw.count(), draw.sizes(), draw.dtype());
    let (groups, stack) = match draw.count() {
        0 => (RowGroups::Labels(draw.input(I32, &[m])?), &[][..]),
        1 => (RowGroups::Offsets(draw.input(I32, &[count + 1])?), &[][..]),
        2 => {
            (RowGroups::Ends { ends: draw.input(I32, &[count])?, alignment: step.max(1) }, &[][..])
        }
        _ => (RowGroups::Counts(draw.input(I32, &[count])?), &[count][..]),
    };
    let a = draw.operand(dtype, &[stack, &[m, k]].concat(), 1)?;
    let gemm = GroupedGemm::new(a, draw.operand(dtype, &[count, n, k], 128)?.t(), groups);
    Some(
        gemm.zero_padding(zeros.max(1))
            .run(draw.stream, draw.output(F32, &[stack, &[m, n]].concat())?),
    )
}

fn k_grouped(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (count, [m, n, k, step], dtype) = (draw.count(), draw.sizes(), draw.dtype());
    let alignment = step.max(1);
    let groups = match draw.count() {
        0 => KGroups::Offsets(draw.input(I32, &[count + 1])?),
        1 => KGroups::Ends { ends: draw.input(I32, &[count])?, alignment },
        _ => KGroups::Sizes { sizes: draw.input(I32, &[count])?, alignment },
    };
    let a = match dtype == BF16 && draw.rng.bool() {
        true => draw.input(dtype, &[m * k])?.into(),
        false => draw.operand(dtype, &[m, k], 1)?,
    };
    let gemm = KGroupedGemm::new(a, draw.operand(dtype, &[n, k], 1)?.t(), groups);
    Some(gemm.run(draw.stream, draw.output(F32, &[count, m, n])?))
}

fn einsum(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (batch, [m, n, k], dtype) = (draw.count(), draw.sizes(), draw.dtype());
    let (a, b) =
        (draw.operand(dtype, &[batch, m, k], 1)?, draw.operand(dtype, &[batch, n, k], 128)?);
    let einsum = Einsum::new("bmk,bnk->mn", a, b).unwrap().accumulate();
    Some(einsum.run(draw.stream, draw.output(F32, &[m, n])?))
}

fn gapped(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (heads, [m, k, left, mid, right], dtype) = (draw.count(), draw.sizes(), draw.dtype());
    let [left, mid, right] =
        [left.max(usize::from(right == 0)), mid, right].map(|n| n.min(1 << 24));
    let a = draw.operand(dtype, &[m, k], 1)?;
    let b = draw.operand(dtype, &[heads * (left + right), k], 128)?;
    let out = draw.output(F32, &[m, heads * (left + mid + right)])?;
    Some(GappedGemm::new(a, b.t(), [left, mid, right]).run(draw.stream, out))
}

fn prenorm(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (splits, [m, n, k]) = (draw.count() + 1, draw.sizes());
    let gemm = PrenormGemm::new(draw.input(BF16, &[m, k])?, draw.input(F32, &[k, n])?);
    let (out, squares) = (draw.output(F32, &[splits, m, n])?, draw.output(F32, &[splits, m])?);
    Some(gemm.num_splits(splits).run(draw.stream, out, squares))
}

fn quantize(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (batch, [rows, cols]) = (draw.count(), draw.sizes());
    let block = [Block::PerToken, Block::PerChannel, Block::PerBlock, Block::PerRow][draw.count()];
    let (shape, [down, across]) = ([batch, rows, cols], block.scale_shape(rows, cols));
    let quantize = Quantize::new(draw.input(BF16, &shape)?, block);
    Some(quantize.run(
        draw.stream,
        draw.output(E4M3, &shape)?,
        draw.output(F32, &[batch, down, across])?,
    ))
}

fn dequantize(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (batch, [rows, cols]) = (draw.count(), draw.sizes());
    let dequantize = Dequantize::new(draw.operand(E4M3, &[batch, rows, cols], 1)?);
    Some(dequantize.run(draw.stream, draw.output(F32, &[batch, rows, cols])?))
}

fn rms_norm(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (batch, [rows, width]) = (draw.count(), draw.sizes());
    let shape = [batch, rows, width];
    let norm = RmsNorm::new(draw.input(F32, &shape)?, draw.input(BF16, &[width])?, 1e-6);
    let (out, sum) = (draw.output(F32, &shape)?, draw.output(F32, &shape)?);
    Some(norm.run_with_residual(draw.stream, draw.input(F32, &shape)?, out, sum))
}

fn activate(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (batch, [rows, cols]) = (draw.count(), draw.sizes());
    let shape = [batch, rows, cols];
    let (gate, up) = (draw.input(F32, &shape)?, draw.input(F32, &shape)?);
    Some(Activate::new(gate, up, Activation::SwiGlu).run(draw.stream, draw.output(F32, &shape)?))
}

fn delta_net(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (heads, slots, [sequences, tokens]) = (draw.count(), draw.count(), draw.sizes());
    let [sequences, tokens] =
        if draw.is_vast { [sequences, tokens] } else { [sequences.min(2), tokens.min(26)] };
    let (keys, values) = ([sequences, tokens, 1, 64], [sequences, tokens, heads, 64]);
    let gates = DeltaGates::Raw {
        a: draw.input(BF16, &values[..3])?,
        b: draw.input(F32, &values[..3])?,
        a_log: draw.input(BF16, &[heads])?,
        dt_bias: draw.input(BF16, &[heads])?,
    };
    let (query, key) = (draw.input(BF16, &keys)?, draw.input(BF16, &keys)?);
    let net = GatedDeltaNet::new(query, key, draw.input(BF16, &values)?, gates)
        .normalize(true)
        .initial_states(draw.input(F32, &[slots, heads, 64, 64])?)
        .initial_slots(draw.input(I32, &[sequences])?);
    let states = draw.output(F32, &[sequences, heads, 64, 64])?;
    Some(net.run(draw.stream, draw.output(BF16, &values)?, states))
}

fn route(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let [tokens, experts] = draw.sizes();
    let (experts, top_k) = (experts.min(1024), draw.count().min(experts));
    let route = Route::softmax(draw.input(BF16, &[tokens, experts])?);
    Some(route.run(
        draw.stream,
        draw.output(I32, &[tokens, top_k])?,
        draw.output(F32, &[tokens, top_k])?,
    ))
}

fn sample(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let [rows, vocabulary] = draw.sizes();
    let sampler = Sampler::logits(draw.input(BF16, &[rows, vocabulary.max(1)])?)
        .top_k_by_row(draw.input(I32, &[rows])?)
        .temperature_by_row(draw.input(F32, &[rows])?);
    Some(sampler.run(draw.stream, draw.output(DType::I64, &[rows, 2])?, draw.output(I32, &[rows])?))
}

fn moe(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (experts, top_k, [tokens, hidden, inner]) = (draw.count(), draw.count(), draw.sizes());
    let (inner, dtype) = (inner.min(1 << 24), draw.dtype());
    let moe = Moe::new(
        draw.operand(dtype, &[tokens, hidden], 1)?,
        draw.input(I32, &[tokens, top_k])?,
        draw.input(F32, &[tokens, top_k])?,
        draw.operand(E4M3, &[experts, 2 * inner, hidden], 128)?,
        draw.operand(E4M3, &[experts, hidden, inner], 128)?,
    );
    Some(moe.run(draw.stream, draw.output(F32, &[tokens, hidden])?))
}

fn attention(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (batch, group, [queries, keys]) = (draw.count(), draw.count(), draw.sizes());
    let (shape, of_keys) = ([batch, group, queries, 128], [batch, 1, keys, 128]);
    let (query, key) = (draw.input(BF16, &shape)?, draw.input(BF16, &of_keys)?);
    let attention =
        Attention::new(query, key, draw.input(BF16, &of_keys)?).causal(Causal::BottomRight);
    Some(attention.run(draw.stream, draw.output(BF16, &shape)?))
}

fn paged_attention(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (tokens, group, pages, [batch, size, listed]) =
        (draw.count(), draw.count(), draw.count(), draw.sizes());
    // A length of i32::MAX takes every listed page.
    let listed = if draw.is_vast { listed } else { listed.min(3) };
    let batch = if draw.is_vast { batch } else { batch.min(16) };
    let (shape, of_cache) = ([batch, tokens, group, 128], [pages, size.max(1), 1, 128]);
    let table = PageTable::dense(draw.input(I32, &[batch, listed])?, draw.input(I32, &[batch])?);
    let (query, keys) = (draw.input(BF16, &shape)?, draw.cache(&of_cache)?);
    let attention = PagedAttention::new(query, keys, draw.cache(&of_cache)?, table)
        .sinks(draw.input(F32, &[group])?);
    Some(attention.run(draw.stream, draw.output(BF16, &shape)?))
}

fn sparse_attention(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (tokens, pages, [heads, size, k]) = (draw.count(), draw.count(), draw.sizes());
    let (query, cache) =
        (draw.input(BF16, &[tokens, heads, 576])?, draw.cache(&[pages, size.min(1 << 24), 576])?);
    let attention = LatentAttention::sparse(query, cache, draw.input(I32, &[tokens, k])?, 0.02);
    Some(attention.run(draw.stream, draw.output(BF16, &[tokens, heads, 512])?))
}

fn rope(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (heads, [tokens, key_heads]) = (draw.count(), draw.sizes());
    let (of_queries, of_keys) = ([tokens, heads, 40], [tokens, key_heads, 16]);
    let (query, key) = (draw.input(F32, &of_queries)?, draw.input(F32, &of_keys)?);
    let table = draw.input(F32, &[130, 16])?;
    let rope = Rope::new(query, key, table, draw.input(I32, &[tokens])?)
        .query_norm(draw.input(BF16, &[40])?, 1e-6);
    Some(rope.run(draw.stream, draw.output(F32, &of_queries)?, draw.output(F32, &of_keys)?))
}

fn embedding(draw: &mut Draw<'_>) -> Option<Result<()>> {
    let (batch, [tokens, vocabulary, width]) = (draw.count(), draw.sizes());
    let embedding =
        Embedding::new(draw.input(I32, &[batch, tokens])?, draw.input(BF16, &[vocabulary, width])?);
    Some(embedding.run(draw.stream, draw.output(BF16, &[batch, tokens, width])?))
}

/// The target, under one layout, against the CPU under another.
fn compare(target: &Target, seeds: u64) {
    let draws =
        (0..CALLS.len()).flat_map(|call| (0..seeds).map(move |seed| (CALLS[call].0, call, seed)));
    target.each(draws, |target, &(_, call, seed)| {
        let (_, call, tolerance) = CALLS[call];
        let [found, expected] =
            [(&target.stream, seed), (&Stream::cpu(), !seed)].map(|(stream, layout_seed)| {
                let mut draw = Draw::new(stream, false, seed, layout_seed);
                call(&mut draw).unwrap().unwrap();
                draw.results()
            });
        let bound = tolerance * expected.iter().fold(0.0, |most, value| value.abs().max(most));
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert!(
                (found - expected).abs() <= bound || (found.is_nan() && expected.is_nan()),
                "element {index} is {found}, not {expected}"
            );
        }
    });
}

fn layout_changes_no_result(target: &Target) {
    compare(target, 100);
}

fn kernels_agree_with_the_cpu(target: &Target) {
    compare(target, 15);
}

/// Sizes that need more than 32 bits together, on a device that only takes notes.
fn vast_calls_are_planned_or_refused(target: &Target) {
    target.each(CALLS, |_, &(_, call, _)| {
        let stream = Arc::<Recorder>::default().stream(DeviceSpec::named("h100").unwrap());
        let results = (0..500).filter_map(|seed| call(&mut Draw::new(&stream, true, seed, seed)));
        let refusals: Vec<_> = results.map(Result::err).collect();
        for error in refusals.iter().flatten() {
            assert!(matches!(error, Error::Unsupported(_) | Error::OutOfMemory { .. }), "{error}");
        }
        assert!(refusals.iter().filter(|refusal| refusal.is_none()).count() > 100);
    });
}

/// Programs fall back on this error, but not on a compiler's.
fn an_older_gpu_is_unsupported(target: &Target) {
    let mut spec = DeviceSpec::named("h100").unwrap();
    spec.capability = (7, 5);
    target.each(CALLS, |_, &(_, call, _)| {
        let stream = Simulator::new(spec.clone(), 0).gpu().default_stream();
        // Calls with nothing to do succeed.
        let error =
            (0..20).find_map(|seed| call(&mut Draw::new(&stream, false, seed, seed))?.err());
        assert!(matches!(error, Some(Error::Unsupported(_))), "{error:?}");
    });
}
