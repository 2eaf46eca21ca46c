//! Attention on the host, one tile of scores at a time.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::job::{AttentionJob, CacheFormat, Heads, KeyIndex, LATENT_SIZE, SCALED_VALUES};
use crate::cpu::matmul::add_product;
use crate::cpu::{element, lines, threads, zeros};
use crate::tensor::Matrices;
use crate::{Causal, DType, Result};

const TILE_ROWS: usize = 128;
const TILE_KEYS: usize = 256;
/// Products that cost as much as converting one element.
const PRODUCTS_PER_ELEMENT: usize = 8;

/// Some rows of one sequence. Each token has a row for each head of a GQA group, so that their keys
/// are read once.
struct Tile {
    sequence: usize,
    rows: Range<usize>,
    /// Where the sequence starts among the keys, or in the page table.
    first_key: usize,
    keys: usize,
    /// How many keys token zero of the tensor would see, before clamping.
    reach: i64,
}

impl Tile {
    fn visible(&self, job: &AttentionJob, row: usize) -> Range<usize> {
        let end = self.reach + (row / job.gqa_group_size()) as i64;
        let start = job.window.map_or(0, |window| end - window as i64);
        let clamp = |key: i64| key.clamp(0, self.keys as i64) as usize;
        clamp(start)..clamp(end)
    }

    /// The batch and row of a key, if there is one.
    ///
    /// # Safety
    /// As for [`run`].
    unsafe fn place(&self, job: &AttentionJob, key: usize) -> Option<[usize; 2]> {
        // SAFETY: passed on from the caller.
        unsafe {
            match &job.keys {
                KeyIndex::Dense | KeyIndex::Ragged(_) => {
                    Some([self.sequence, self.first_key + key])
                }
                KeyIndex::Paged(pages) => Some(pages.place(self.sequence, self.first_key, key)),
                KeyIndex::Sparse(slots) => {
                    let slot = element::read_index(&slots.table, [self.sequence, key]);
                    let slot = usize::try_from(slot).ok()?;
                    (slot / slots.size < slots.count)
                        .then(|| [slot / slots.size, slot % slots.size])
                }
            }
        }
    }
}

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(crate) unsafe fn run(job: &AttentionJob) -> Result<()> {
    let (group, key_heads) = (job.gqa_group_size(), job.key.shape[1]);
    let (mut tiles, mut reached) = (Vec::new(), [0; 2]);
    for sequence in 0..job.sequences {
        // Ranges that do not overlap, whatever the offsets hold.
        let mut between = |offsets: &Matrices, tokens: usize, which: usize| {
            // SAFETY: passed on from the caller.
            let entry = |index| unsafe { element::read_count(offsets, [0, index]) }.min(tokens);
            let start = entry(sequence).max(reached[which]);
            reached[which] = entry(sequence + 1).max(start);
            [start, reached[which] - start]
        };
        let [first_query, queries] = match &job.query_offsets {
            None => [0, job.query.shape[2]],
            Some(offsets) => between(offsets, job.query.shape[2], 0),
        };
        // SAFETY: passed on from the caller.
        let [first_key, keys] = unsafe {
            match &job.keys {
                KeyIndex::Dense => [0, job.capacity()],
                KeyIndex::Ragged(offsets) => between(offsets, job.capacity(), 1),
                KeyIndex::Paged(pages) => pages.extent(sequence),
                KeyIndex::Sparse(slots) => [0, slots.extent(sequence)[1].min(slots.listed)],
            }
        };
        let reach = match job.causal {
            None => keys as i64,
            Some(Causal::TopLeft) => 1,
            Some(Causal::BottomRight) => 1 + keys as i64 - queries as i64,
        } - first_query as i64;
        let rows = lines::pieces(first_query * group..(first_query + queries) * group, TILE_ROWS);
        tiles.extend(rows.map(|rows| Tile { sequence, rows, first_key, keys, reach }));
    }

    // Reading a key costs as much as several rows' products with it.
    let cost = |tile: &Tile| (tile.rows.len() + PRODUCTS_PER_ELEMENT) * tile.keys;
    let scores = tiles.iter().map(cost).fold(0, usize::saturating_add);
    let effort = scores.saturating_mul(key_heads * job.head_size / PRODUCTS_PER_ELEMENT);
    let workspaces = (0..threads::worthwhile(effort)).map(|_| Workspace::new(job.head_size));
    let workspaces = workspaces.collect::<Result<Vec<_>>>()?;
    threads::for_each([1, key_heads, tiles.len()], workspaces, |workspace, [_, head, tile]| {
        // SAFETY: tiles lie inside the tensors, and share no row of the outputs.
        unsafe { workspace.attend(job, head, &tiles[tile]) };
    });
    Ok(())
}

/// Fills `line` from one row of `source`, and then of `rope`.
///
/// # Safety
/// The row must be readable host memory.
unsafe fn read_row(
    source: &Heads,
    rope: Option<&Heads>,
    format: CacheFormat,
    [batch, head, row]: [usize; 3],
    line: &mut [f32],
) {
    let (line, rest) = line.split_at_mut(if rope.is_some() { LATENT_SIZE } else { line.len() });
    // SAFETY: passed on from the caller.
    unsafe {
        lines::read(&source.stack(batch), [head, row, 0], line);
        if let Some(rope) = rope {
            lines::read(&rope.stack(batch), [head, row, 0], rest);
        }
        if format == CacheFormat::ScaledFp8 {
            let address = source.stack(batch).address_of(head, row, LATENT_SIZE);
            for (index, values) in line.chunks_exact_mut(SCALED_VALUES).enumerate() {
                let scale = lines::read_one(&Matrices::rows(address, DType::F32, 0), [0, 0, index]);
                values.iter_mut().for_each(|value| *value *= scale);
            }
        }
    }
}

struct Workspace {
    queries: Vec<f32>,
    /// A tile of keys, and then their values.
    operand: Vec<f32>,
    scores: Vec<f32>,
    totals: Vec<f32>,
    places: Vec<[usize; 2]>,
}

impl Workspace {
    fn new(head_size: usize) -> Result<Self> {
        Ok(Self {
            queries: zeros(TILE_ROWS * head_size)?,
            operand: zeros(TILE_KEYS * head_size)?,
            scores: zeros(TILE_ROWS * TILE_KEYS)?,
            totals: zeros(TILE_ROWS * head_size)?,
            places: Vec::with_capacity(TILE_KEYS),
        })
    }

    /// # Safety
    /// As for [`run`], and no other thread may write these rows of this head's group.
    unsafe fn attend(&mut self, job: &AttentionJob, key_head: usize, tile: &Tile) {
        let Self { queries, operand, scores, totals, places } = self;
        let AttentionJob { head_size, value_size, format, .. } = *job;
        let (rows, scale, group) = (tile.rows.len(), job.log2_scale(), job.gqa_group_size());
        let [query_rope, key_rope] = [0, 1].map(|index| job.rope.as_ref().map(|rope| &rope[index]));
        let place_of = |row: usize| [tile.sequence, key_head * group + row % group, row / group];
        for (row, line) in tile.rows.clone().zip(queries.chunks_exact_mut(head_size)) {
            // SAFETY: the row is one of the queries.
            unsafe { read_row(&job.query, query_rope, CacheFormat::Plain, place_of(row), line) };
        }
        // Small products are summed in other orders, so each has whole steps of keys and two rows
        // or more. A row's bits then depend on nothing but its own keys.
        let padded_rows = rows.max(2);
        let totals = &mut totals[..padded_rows * value_size];
        totals.fill(0.0);
        let mut softmaxes = [Softmax { largest: f32::MIN, sum: 0.0 }; TILE_ROWS];

        let [first, last] = [tile.rows.start, tile.rows.end - 1].map(|row| tile.visible(job, row));
        // Steps start at multiples of their size, so that a row's sums do not depend on its tile.
        for step in lines::pieces(first.start / TILE_KEYS * TILE_KEYS..last.end, TILE_KEYS) {
            let start = step.start.max(first.start);
            places.clear();
            // SAFETY: the keys are the sequence's own.
            places.extend((start..step.end).filter_map(|key| unsafe { tile.place(job, key) }));
            let count = places.len();
            if count == 0 {
                continue;
            }
            let read = |source: &Heads, rope: Option<&Heads>, size: usize, operand: &mut [f32]| {
                for (&[batch, row], line) in places.iter().zip(operand.chunks_exact_mut(size)) {
                    // SAFETY: places lie inside the keys.
                    unsafe { read_row(source, rope, format, [batch, key_head, row], line) };
                }
                operand[count * size..TILE_KEYS * size].fill(0.0);
            };
            read(&job.key, key_rope, head_size, operand);
            let scores = &mut scores[..padded_rows * TILE_KEYS];
            scores.fill(0.0);
            let by_rows = [head_size, 1];
            add_product(
                [padded_rows, TILE_KEYS, head_size],
                (queries, by_rows),
                (operand, by_rows),
                scores,
                TILE_KEYS,
            );
            if let Some(factor) = job.cap_factor() {
                scores.iter_mut().for_each(|score| *score = (*score * factor).tanh());
            } else if job.negates() {
                scores.iter_mut().for_each(|score| *score = -*score);
            }
            for (row, scores) in scores.chunks_exact_mut(TILE_KEYS).take(rows).enumerate() {
                // Absent keys shift the others, but only where none is hidden.
                let visible = tile.visible(job, tile.rows.start + row);
                let [from, to] =
                    [visible.start, visible.end].map(|key| key.saturating_sub(start).min(count));
                scores[..from].fill(0.0);
                scores[to..].fill(0.0);
                let shrinkage = softmaxes[row].weigh(&mut scores[from..to], scale);
                let totals = &mut totals[row * value_size..][..value_size];
                totals.iter_mut().for_each(|total| *total *= shrinkage);
            }
            // Latent keys begin with their values.
            let stride = if key_rope.is_some() { head_size } else { value_size };
            if key_rope.is_none() {
                read(&job.value, None, value_size, operand);
            }
            let (weights, values) = ((&*scores, [TILE_KEYS, 1]), (&operand[..], [1, stride]));
            add_product([padded_rows, value_size, TILE_KEYS], weights, values, totals, value_size);
        }

        let results = totals.chunks_exact_mut(value_size).zip(softmaxes);
        for (row, (totals, softmax)) in tile.rows.clone().zip(results) {
            let [batch, head, token] = place_of(row);
            // SAFETY: there is a sink for each head, and the row is this thread's alone.
            unsafe {
                let sink = job.sinks.map(|sinks| lines::read_one(&sinks, [0, 0, head]));
                let [factor, logarithm] = softmax.finish(scale, sink);
                totals.iter_mut().for_each(|total| *total *= factor * job.value_scale);
                lines::write(&job.out.stack(batch), [head, token, 0], totals);
                if let Some(lse) = &job.lse {
                    lines::write(
                        &lse.stack(batch),
                        [head, token, 0],
                        &[logarithm * job.lse_factor()],
                    );
                }
            }
        }
    }
}

/// One query's scores so far: the largest, and the sum of their weights relative to it.
#[derive(Clone, Copy)]
struct Softmax {
    largest: f32,
    sum: f32,
}

impl Softmax {
    /// Turns scores into weights, and returns the factor that earlier weights shrink by.
    fn weigh(&mut self, scores: &mut [f32], log2_scale: f32) -> f32 {
        let largest = scores.iter().copied().fold(self.largest, f32::max);
        let shrinkage = ((self.largest - largest) * log2_scale).exp2();
        scores.iter_mut().for_each(|score| *score = ((*score - largest) * log2_scale).exp2());
        *self = Self { largest, sum: self.sum * shrinkage + scores.iter().sum::<f32>() };
        shrinkage
    }

    /// What normalises the weights, and the log-sum-exp to base 2.
    fn finish(self, log2_scale: f32, sink: Option<f32>) -> [f32; 2] {
        let Self { largest, sum } = self;
        let largest = largest * log2_scale;
        let (top, share, sum) = match sink.map(|sink| sink * LOG2_E) {
            None | Some(f32::NEG_INFINITY) => (largest, 1.0, sum),
            Some(sink) if largest >= sink => (largest, 1.0, sum + (sink - largest).exp2()),
            Some(sink) => {
                let share = (largest - sink).exp2();
                (sink, share, sum * share + 1.0)
            }
        };
        [if sum == 0.0 { 0.0 } else { share / sum }, top + sum.log2()]
    }
}
