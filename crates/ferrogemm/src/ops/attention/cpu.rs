//! Attention on the host, one tile of scores at a time.

use std::ops::Range;

use super::job::{AttentionJob, Heads, Offsets};
use crate::cpu::matmul::add_product;
use crate::cpu::{element, lines, threads, zeros};
use crate::{Causal, Result};

const TILE_ROWS: usize = 128;
const TILE_KEYS: usize = 256;
/// Products that cost as much as converting one element.
const PRODUCTS_PER_ELEMENT: usize = 8;

/// Some queries of one sequence.
struct Tile {
    rows: Range<usize>,
    keys: Range<usize>,
    /// How many keys the first row sees, before clamping. Each later row sees one more.
    reach: i64,
}

impl Tile {
    fn visible(&self, row: usize) -> usize {
        (self.reach + row as i64).clamp(0, self.keys.len() as i64) as usize
    }
}

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(crate) unsafe fn run(job: &AttentionJob) -> Result<()> {
    let ([batch, heads, queries], keys) = (job.query.shape, job.key.shape[2]);
    let mut tiles = Vec::new();
    let mut add_sequence = |(rows, keys): (Range<usize>, Range<usize>)| {
        let first_reach = match job.causal {
            None => keys.len() as i64,
            Some(Causal::TopLeft) => 1,
            Some(Causal::BottomRight) => 1 + keys.len() as i64 - rows.len() as i64,
        };
        tiles.extend(lines::pieces(rows.clone(), TILE_ROWS).map(|piece| {
            let reach = first_reach + (piece.start - rows.start) as i64;
            Tile { rows: piece, keys: keys.clone(), reach }
        }));
    };
    match job.offsets {
        None => add_sequence((0..queries, 0..keys)),
        // SAFETY: passed on from the caller.
        Some([of_queries, of_keys]) => unsafe {
            sequences(of_queries, queries).zip(sequences(of_keys, keys)).for_each(add_sequence);
        },
    }

    let scores: usize = tiles.iter().map(|tile| tile.rows.len() * tile.keys.len()).sum();
    let effort = scores.saturating_mul(batch * heads * job.head_size / PRODUCTS_PER_ELEMENT);
    let workspaces = (0..threads::worthwhile(effort)).map(|_| Workspace::new(job.head_size));
    let workspaces = workspaces.collect::<Result<Vec<_>>>()?;
    threads::for_each([batch, heads, tiles.len()], workspaces, |workspace, [batch, head, tile]| {
        // SAFETY: tiles lie inside the tensors, and share no row of the outputs.
        unsafe { workspace.attend(job, batch, head, &tiles[tile]) };
    });
    Ok(())
}

/// Ranges within `tokens` that do not overlap, whatever the offsets hold.
///
/// # Safety
/// The offsets must be host memory for as long as the iterator lives.
unsafe fn sequences(offsets: Offsets, tokens: usize) -> impl Iterator<Item = Range<usize>> {
    // SAFETY: passed on from the caller.
    let entry =
        move |index| unsafe { element::read_count(&offsets.entries, [0, index]) }.min(tokens);
    (1..=offsets.sequences).scan(entry(0), move |reached, index| {
        let range = *reached..entry(index).max(*reached);
        *reached = range.end;
        Some(range)
    })
}

struct Workspace {
    queries: Vec<f32>,
    /// A tile of keys, and then their values.
    operand: Vec<f32>,
    scores: Vec<f32>,
    totals: Vec<f32>,
}

impl Workspace {
    fn new(head_size: usize) -> Result<Self> {
        Ok(Self {
            queries: zeros(TILE_ROWS * head_size)?,
            operand: zeros(TILE_KEYS * head_size)?,
            scores: zeros(TILE_ROWS * TILE_KEYS)?,
            totals: zeros(TILE_ROWS * head_size)?,
        })
    }

    /// # Safety
    /// As for [`run`], and no other thread may write these rows of this head.
    unsafe fn attend(&mut self, job: &AttentionJob, batch: usize, head: usize, tile: &Tile) {
        let Self { queries, operand, scores, totals } = self;
        let (size, rows, scale) = (job.head_size, tile.rows.len(), job.log2_scale());
        let read = |source: &Heads, head: usize, rows: Range<usize>, target: &mut [f32]| {
            for (row, line) in rows.zip(target.chunks_exact_mut(size)) {
                // SAFETY: the line is one row of the source.
                unsafe { lines::read(&source.stack(batch), [head, row, 0], line) };
            }
        };
        read(&job.query, head, tile.rows.clone(), queries);
        if job.scale < 0.0 {
            queries.iter_mut().for_each(|value| *value = -*value);
        }
        totals.fill(0.0);
        let mut softmaxes = [Softmax { largest: f32::MIN, sum: 0.0 }; TILE_ROWS];

        let first_key = tile.keys.start;
        for keys in lines::pieces(first_key..first_key + tile.visible(rows - 1), TILE_KEYS) {
            let count = keys.len();
            let scores = &mut scores[..rows * count];
            scores.fill(0.0);
            read(&job.key, head / job.gqa_group_size(), keys.clone(), operand);
            add_product(
                [rows, count, size],
                (queries, [size, 1]),
                (operand, [size, 1]),
                scores,
                count,
            );
            for (row, scores) in scores.chunks_exact_mut(count).enumerate() {
                let visible = (first_key + tile.visible(row)).clamp(keys.start, keys.end);
                let (seen, hidden) = scores.split_at_mut(visible - keys.start);
                hidden.fill(0.0);
                let shrinkage = softmaxes[row].weigh(seen, scale);
                totals[row * size..][..size].iter_mut().for_each(|total| *total *= shrinkage);
            }
            read(&job.value, head / job.gqa_group_size(), keys, operand);
            add_product(
                [rows, size, count],
                (scores, [count, 1]),
                (operand, [1, size]),
                totals,
                size,
            );
        }

        let results = totals.chunks_exact_mut(size).zip(softmaxes);
        for (row, (totals, Softmax { largest, sum })) in tile.rows.clone().zip(results) {
            totals
                .iter_mut()
                .for_each(|total| *total = if sum == 0.0 { 0.0 } else { *total / sum });
            let logarithm = (largest * scale + sum.log2()) * job.lse_factor();
            // SAFETY: the row is this thread's alone.
            unsafe {
                lines::write(&job.out.stack(batch), [head, row, 0], totals);
                if let Some(lse) = &job.lse {
                    lines::write(&lse.stack(batch), [head, row, 0], &[logarithm]);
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
}
