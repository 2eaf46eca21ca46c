//! A small, ragged call of every family of kernels.

use ferrogemm::internals::PackScales;
use ferrogemm::{
    Attention, Block, Causal, Dequantize, E4M3, E8M0, Gemm, GroupedGemm, IndexerKeys,
    IndexerLogits, IndexerTopK, KGroupedGemm, KGroups, Linear, Moe, Operand, PrenormGemm, Quantize,
    Result, Route, RowGroups, Stream, TensorScale, bf16, f16,
};

use super::rig::{Rig, Small};

pub struct Family {
    pub name: &'static str,
    /// Relative to the largest result. Zero demands equal values.
    pub tolerance: f32,
    call: fn(&mut Rig) -> Result<()>,
}

impl Family {
    const fn exact(name: &'static str, call: fn(&mut Rig) -> Result<()>) -> Self {
        Self { name, tolerance: 0.0, call }
    }

    pub fn results(&self, stream: &Stream) -> Result<Vec<f32>> {
        let mut rig = Rig::new(stream);
        (self.call)(&mut rig)?;
        Ok(rig.results)
    }
}

pub const FAMILIES: &[Family] = &[
    Family::exact("gemm, BF16", large_bf16),
    Family::exact("gemm, FP16, transposed, with terms", transposed_f16),
    Family::exact("gemm, FP8", large_fp8),
    Family::exact("gemm, FP8, few rows and odd K", thin_fp8),
    Family::exact("gemm, MXFP8 by MXFP4", microscaled_product),
    Family::exact("linear, MXFP8", microscaled_layer),
    Family::exact("grouped gemm, labels", labelled_groups),
    Family::exact("grouped gemm, counts", masked_groups),
    Family::exact("k-grouped gemm", k_groups),
    Family::exact("k-grouped gemm, MXFP8", microscaled_k_groups),
    Family::exact("prenorm gemm", prenorm),
    Family::exact("quantize, block FP8", |rig| round_trip::<E4M3, f32>(rig, Block::PerToken)),
    Family::exact("quantize, MXFP8 and NVFP4", microscaled_casts),
    Family::exact("pack scales", pack_scales),
    Family::exact("indexer, ranged keys", ranged_indexer),
    Family::exact("indexer, paged top k", paged_indexer),
    Family { name: "route", tolerance: 1e-6, call: route },
    // The GPU's exponential is approximate, which can move an activation by one step of E4M3.
    Family { name: "moe", tolerance: 0.03, call: moe },
    Family { name: "attention", tolerance: 2e-3, call: attention },
];

fn large_bf16(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (250, 760, 328);
    let (a, b) = (rig.integers::<bf16>(&[m, k])?, rig.integers::<bf16>(&[n, k])?);
    let mut out = rig.integers::<bf16>(&[m, n])?;
    rig.use_few_multiprocessors();
    Gemm::new(a.view(), b.view().t()).run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn transposed_f16(rig: &mut Rig) -> Result<()> {
    let (batch, m, n, k) = (3, 72, 56, 150);
    let (a, b) = (rig.integers::<f16>(&[batch, k, m])?, rig.integers::<f16>(&[batch, k, n])?);
    let (bias, mut out) = (rig.integers::<f16>(&[n])?, rig.integers::<f32>(&[batch, m, n])?);
    let gemm = Gemm::new(a.view().t(), b.view()).alpha(-0.5).bias(bias.view()).accumulate();
    gemm.run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn fp8_product(rig: &mut Rig, [m, n, k]: [usize; 3]) -> Result<()> {
    let (a, b) = (rig.fp8(&[m, k], 1)?, rig.fp8(&[n, k], 128)?);
    let mut out = rig.integers::<bf16>(&[m, n])?;
    Gemm::new(a.operand(), b.operand().t()).run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn large_fp8(rig: &mut Rig) -> Result<()> {
    rig.use_few_multiprocessors();
    fp8_product(rig, [250, 376, 656])
}

fn thin_fp8(rig: &mut Rig) -> Result<()> {
    fp8_product(rig, [7, 136, 2003])
}

fn microscaled_product(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (13, 136, 384);
    let (a, a_scales) = (rig.integers::<E4M3>(&[m, k])?, rig.powers_of_two::<E8M0>(&[m, k / 32])?);
    // Pairs of 0, 1, 2 and their negatives.
    let b =
        rig.drawn::<u8>(&[n, k / 2], &[0x02, 0x24, 0x4a, 0xac, 0xc0].map(|code: u8| code.into()))?;
    let (b_scales, mut out) =
        (rig.powers_of_two::<E8M0>(&[n, k / 32])?, rig.integers::<f32>(&[m, n])?);
    let (a, b) =
        (Operand::scaled(a.view(), a_scales.view()), Operand::scaled(b.view(), b_scales.view()));
    Gemm::new(a, b.t()).run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

/// Large enough for Hopper to widen both operands.
fn microscaled_layer(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (515, 520, 112);
    let (x, weight) = (rig.integers::<bf16>(&[m, k])?, rig.integers::<E4M3>(&[n, k])?);
    let (scales, mut out) = (rig.powers_of_two::<E8M0>(&[n, 4])?, rig.integers::<f32>(&[m, n])?);
    Linear::new(x.view(), Operand::scaled(weight.view(), scales.view()))
        .run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn labelled_groups(rig: &mut Rig) -> Result<()> {
    let runs = [(2, 150), (-1, 9), (0, 101)];
    let labels: Vec<_> = runs.into_iter().flat_map(|(label, rows)| vec![label; rows]).collect();
    let (m, n, k) = (labels.len(), 248, 200);
    let (a, b) = (rig.integers::<bf16>(&[m, k])?, rig.integers::<bf16>(&[3, n, k])?);
    let (labels, mut out) = (rig.indices(&labels)?, rig.integers::<bf16>(&[m, n])?);
    rig.use_few_multiprocessors();
    let gemm = GroupedGemm::new(a.view(), b.view().t(), RowGroups::Labels(labels.view()));
    gemm.run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn masked_groups(rig: &mut Rig) -> Result<()> {
    let (groups, m, n, k) = (4, 16, 136, 384);
    let (a, b) = (rig.fp8(&[groups, m, k], 1)?, rig.fp8(&[groups, n, k], 128)?);
    let (counts, mut out) = (rig.indices(&[16, 3, 0, 11])?, rig.integers::<bf16>(&[groups, m, n])?);
    let gemm = GroupedGemm::new(a.operand(), b.operand().t(), RowGroups::Counts(counts.view()));
    gemm.run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn k_groups(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (72, 56, 384);
    let (a, b) = (rig.fp8(&[m, k], 1)?, rig.fp8(&[n, k], 1)?);
    let (offsets, mut out) = (rig.indices(&[0, 201, 201, 320])?, rig.integers::<f32>(&[3, m, n])?);
    let gemm = KGroupedGemm::new(a.operand(), b.operand().t(), KGroups::Offsets(offsets.view()));
    gemm.accumulate().run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

/// One operand has K contiguous, and the other N.
fn microscaled_k_groups(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (72, 56, 192);
    let (a, a_scales) = (rig.integers::<E4M3>(&[m, k])?, rig.powers_of_two::<E8M0>(&[m, k / 32])?);
    let (b, b_scales) = (rig.integers::<E4M3>(&[k, n])?, rig.powers_of_two::<E8M0>(&[k / 32, n])?);
    let (offsets, mut out) = (rig.indices(&[0, 105, 105, 160])?, rig.integers::<f32>(&[3, m, n])?);
    let (a, b) =
        (Operand::scaled(a.view(), a_scales.view()), Operand::scaled(b.view(), b_scales.view()));
    KGroupedGemm::new(a, b, KGroups::Offsets(offsets.view())).run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn prenorm(rig: &mut Rig) -> Result<()> {
    let (m, n, k) = (70, 24, 2200);
    let (a, b) = (rig.integers::<bf16>(&[m, k])?, rig.integers::<f32>(&[n, k])?);
    let (mut out, mut squares) = (rig.integers::<f32>(&[m, n])?, rig.integers::<f32>(&[m])?);
    PrenormGemm::new(a.view(), b.view().t()).run(
        &rig.stream,
        out.view_mut(),
        squares.view_mut(),
    )?;
    rig.keep(&out)?;
    rig.keep(&squares)
}

/// Quantizes and dequantizes. Values of FP4 come in pairs.
fn round_trip<Value: Small, Scale: Small>(rig: &mut Rig, block: Block) -> Result<()> {
    let (rows, cols, is_nv) = (136, 256, block == Block::Nv);
    let (x, mut back) = (rig.reals::<bf16>(&[rows, cols])?, rig.integers::<f32>(&[rows, cols])?);
    let mut values = rig.drawn::<Value>(&[rows, if is_nv { cols / 2 } else { cols }], &[1.0])?;
    let mut scales = rig.drawn::<Scale>(&block.scale_shape(rows, cols), &[1.0])?;
    let mut whole = rig.drawn::<f32>(&[], &[1.0])?;
    let mut quantize = Quantize::new(x.view(), block);
    if is_nv {
        TensorScale::new(x.view()).run(&rig.stream, whole.view_mut())?;
        quantize = quantize.tensor_scale(whole.view());
    }
    quantize.run(&rig.stream, values.view_mut(), scales.view_mut())?;
    Dequantize::new(Operand::scaled(values.view(), scales.view()))
        .run(&rig.stream, back.view_mut())?;
    rig.keep(&values)?;
    rig.keep(&scales)?;
    rig.keep(&back)
}

fn microscaled_casts(rig: &mut Rig) -> Result<()> {
    round_trip::<E4M3, E8M0>(rig, Block::Mx)?;
    round_trip::<u8, E4M3>(rig, Block::Nv)
}

fn pack_scales(rig: &mut Rig) -> Result<()> {
    // Three bytes of a word are as many as the results hold exactly.
    let (scales, mut words) = (rig.powers_of_two::<f32>(&[70, 3])?, rig.integers::<i32>(&[70, 1])?);
    PackScales::new(scales.view()).run(&rig.stream, words.view_mut())?;
    rig.keep(&words)
}

const HEADS: usize = 32;
const HEAD_SIZE: usize = 128;

fn ranged_indexer(rig: &mut Rig) -> Result<()> {
    let (rows, keys) = (5, 300);
    let q = rig.integers::<E4M3>(&[rows, HEADS, HEAD_SIZE])?;
    let (weights, mut out) =
        (rig.integers::<f32>(&[rows, HEADS])?, rig.integers::<f32>(&[rows, keys])?);
    let (values, scales) =
        (rig.integers::<E4M3>(&[keys, HEAD_SIZE])?, rig.powers_of_two::<f32>(&[keys])?);
    let (starts, ends) =
        (rig.indices(&[0, 17, 40, 0, 299])?, rig.indices(&[300, 200, 40, 65, 300])?);
    let keys = IndexerKeys::ranged(values.view(), scales.view(), starts.view(), ends.view());
    IndexerLogits::new(q.view(), weights.view(), keys).run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn paged_indexer(rig: &mut Rig) -> Result<()> {
    let (pages, page_size) = (6, 64);
    let mut bytes = Vec::new();
    for _ in 0..pages {
        let keys = rig.draw::<E4M3>(page_size * HEAD_SIZE, &[-2.0, -1.0, 1.0, 3.0]);
        bytes.extend(keys.into_iter().map(E4M3::to_bits));
        bytes
            .extend(rig.draw::<f32>(page_size, &[0.5, 1.0]).into_iter().flat_map(f32::to_le_bytes));
    }
    let cache = rig.listed(&[pages, page_size, 1, HEAD_SIZE + 4], &bytes)?;
    let (table, lengths) = (rig.listed(&[2, 3], &[4, 0, 3, 1, 5, 2])?, rig.indices(&[190, 70])?);
    let q = rig.integers::<E4M3>(&[2, 1, HEADS, HEAD_SIZE])?;
    let (weights, mut out) = (rig.integers::<f32>(&[2, HEADS])?, rig.integers::<i32>(&[2, 40])?);
    let keys = IndexerKeys::paged(cache.view(), table.view(), lengths.view());
    IndexerTopK::new(q.view(), weights.view(), keys).run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn route(rig: &mut Rig) -> Result<()> {
    let logits = rig.reals::<f32>(&[9, 64])?;
    let (mut ids, mut weights) = (rig.integers::<i32>(&[9, 4])?, rig.integers::<f32>(&[9, 4])?);
    Route::softmax(logits.view()).run(&rig.stream, ids.view_mut(), weights.view_mut())?;
    rig.keep(&ids)?;
    rig.keep(&weights)
}

fn moe(rig: &mut Rig) -> Result<()> {
    let (tokens, experts, hidden, intermediate) = (9, 3, 256, 128);
    let (x, mut out) =
        (rig.reals::<bf16>(&[tokens, hidden])?, rig.integers::<bf16>(&[tokens, hidden])?);
    let ids = rig.drawn::<i32>(&[tokens, 2], &[-1.0, 0.0, 1.0, 2.0])?;
    let weights = rig.powers_of_two::<f32>(&[tokens, 2])?;
    let gate_up = rig.fp8(&[experts, 2 * intermediate, hidden], 128)?;
    let down = rig.fp8(&[experts, hidden, intermediate], 128)?;
    let layer = Moe::new(x.view(), ids.view(), weights.view(), gate_up.operand(), down.operand());
    // The portable path never fuses, so between them the paths check both ways.
    layer.fuse_activation(true).run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}

fn attention(rig: &mut Rig) -> Result<()> {
    let (queries, keys) = ([1, 2, 150, 64], [1, 1, 210, 64]);
    let (query, mut out) = (rig.reals::<f16>(&queries)?, rig.integers::<f16>(&queries)?);
    let (key, value) = (rig.reals::<f16>(&keys)?, rig.reals::<f16>(&keys)?);
    let attention = Attention::new(query.view(), key.view(), value.view());
    attention.causal(Causal::BottomRight).run(&rig.stream, out.view_mut())?;
    rig.keep(&out)
}
