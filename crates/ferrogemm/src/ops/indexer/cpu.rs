//! Indexer logits and their top k on the host.

use std::cmp::Reverse;
use std::ops::Range;

use super::job::{Logits, Scoring, Selection, Store};
use super::keys::place_in_page;
use crate::cpu::element::{read_count, write_index};
use crate::cpu::matmul::add_product;
use crate::cpu::{factor, lines, threads, zeros};
use crate::format::{Factor, MX_BLOCK, Scales};
use crate::tensor::Matrices;
use crate::{DType, Format, Result};

/// Keys that are converted and multiplied at a time.
const PANEL_KEYS: usize = 256;
/// Columns in one task, so that a few long rows still occupy every core.
const TASK_COLS: usize = 16 * PANEL_KEYS;

/// # Safety
/// Both must describe live host memory, and nothing else may use the output.
pub(crate) unsafe fn logits(scoring: &Scoring, logits: &Logits) -> Result<()> {
    let workspaces = Workspace::for_threads(scoring, usize::MAX, TASK_COLS)?;
    let tasks = [scoring.sequences, scoring.steps, logits.cols.div_ceil(TASK_COLS)];
    threads::for_each(tasks, workspaces, |workspace, [sequence, step, piece]| {
        // SAFETY: the row exists, and these columns of it are this task's alone.
        unsafe {
            let row = Row::new(scoring, sequence, step);
            let cols = lines::piece(piece, TASK_COLS, logits.cols);
            let origin = if logits.is_relative { row.keys.start } else { 0 };
            let within = |key: usize| (key - origin).clamp(cols.start, cols.end);
            let live = within(row.keys.start)..within(row.keys.end);
            let write = |col, line: &[f32]| lines::write(&logits.out, [0, row.index, col], line);
            write(live.start, workspace.score(&row, live.start + origin..live.end + origin));
            if logits.fills {
                workspace.logits.fill(f32::NEG_INFINITY);
                write(cols.start, &workspace.logits[..live.start - cols.start]);
                write(live.end, &workspace.logits[..cols.end - live.end]);
            }
        }
    });
    Ok(())
}

/// # Safety
/// As for [`logits`].
pub(crate) unsafe fn top_k(scoring: &Scoring, selection: &Selection) -> Result<()> {
    let workspaces = Workspace::for_threads(scoring, selection.chunk_rows, scoring.ranges.longest)?;
    let tasks = [1, scoring.sequences, scoring.steps];
    threads::for_each(tasks, workspaces, |workspace, [_, sequence, step]| {
        // SAFETY: the row exists, and its output is this task's alone.
        unsafe {
            let row = Row::new(scoring, sequence, step);
            let mut chosen = largest(workspace.score(&row, row.keys.clone()), selection.k);
            for slot in 0..selection.k {
                let index = chosen.next().map_or(-1, |position| {
                    let key = row.keys.start + position;
                    (if selection.is_physical { row.locate(key).index } else { position }) as i32
                });
                write_index(&selection.out, [row.index, slot], index);
            }
        }
    });
    Ok(())
}

/// The positions of the `k` largest, in ascending order.
fn largest(logits: &[f32], k: usize) -> impl Iterator<Item = usize> {
    let standing = |position: usize| {
        let logit = logits[position];
        let bits = if logit.is_nan() { i32::MAX } else { (logit + 0.0).to_bits() as i32 };
        (Reverse(if bits < 0 { bits ^ i32::MAX } else { bits }), position)
    };
    // Candidates are thinned out whenever they double, so that memory follows k.
    let mut best = Vec::new();
    let thin_out = |best: &mut Vec<_>| {
        if best.len() > k {
            best.select_nth_unstable(k);
            best.truncate(k);
        }
    };
    for position in 0..logits.len() {
        best.push(standing(position));
        if best.len() == 2 * k {
            thin_out(&mut best);
        }
    }
    thin_out(&mut best);
    best.sort_unstable_by_key(|&(_, position)| position);
    best.into_iter().map(|(_, position)| position)
}

struct Row<'s> {
    scoring: &'s Scoring,
    sequence: usize,
    step: usize,
    index: usize,
    /// Where the sequence starts in a page table.
    first_entry: usize,
    keys: Range<usize>,
}

/// Where one key is stored.
struct Key {
    index: usize,
    values: Matrices,
    scale: u64,
}

impl<'s> Row<'s> {
    /// The row must exist.
    unsafe fn new(scoring: &'s Scoring, sequence: usize, step: usize) -> Self {
        let ranges = &scoring.ranges;
        // SAFETY: every row has its bounds, or its length.
        let ([start, end], first_entry) = unsafe {
            match &scoring.store {
                Store::Matrix { bounds, .. } => {
                    (bounds.map(|side| read_count(&side, [0, step])), 0)
                }
                Store::Pages { pages, .. } => {
                    let [first_entry, keys] = pages.starting_at(sequence, step).unclamped_extent(0);
                    ([0, keys], first_entry)
                }
            }
        };
        let (start, shortfall) =
            (start.min(ranges.keys), ranges.shortfall.map_or(0, |first| first - step));
        let end = end.saturating_sub(shortfall).clamp(start, ranges.keys);
        let keys = start..end.min(start + ranges.longest);
        Self { scoring, sequence, step, index: sequence * scoring.steps + step, first_entry, keys }
    }

    /// The key must be one of the row's.
    unsafe fn locate(&self, key: usize) -> Key {
        match self.scoring.store {
            Store::Matrix { values, scales, .. } => Key {
                index: key,
                values: Matrices { address: values.address_of(0, key, 0), ..values },
                scale: scales.address_of(0, 0, key),
            },
            Store::Pages { address, step_bytes, pages } => {
                // SAFETY: ranges end within the table.
                let [page, offset] = unsafe { pages.place(self.sequence, self.first_entry, key) };
                let (size, dtype) = (pages.size, self.scoring.q.dtype);
                let key_bytes = self.scoring.head_size / dtype.values_per_element();
                let [address, scale] = place_in_page(size, key_bytes, offset)
                    .map(|byte| address + (page * step_bytes + byte) as u64);
                Key {
                    index: page * size + offset,
                    values: Matrices {
                        address,
                        dtype,
                        batch_stride: 0,
                        row_stride: 0,
                        col_stride: 1,
                    },
                    scale,
                }
            }
        }
    }
}

/// A query or a key, times the E8M0 scales at address `word` if it has any. Both must exist.
unsafe fn read_vector(values: Matrices, word: Option<u64>, line: &mut [f32]) {
    let entries = |address| Matrices { address, dtype: DType::E8M0, col_stride: 1, ..values };
    let format = Format::of(values.dtype, DType::E8M0, [1, MX_BLOCK]);
    let scales = word.map(|address| Scales::of(entries(address), format));
    // SAFETY: passed on from the caller.
    unsafe { factor::read(&Factor { values, scales }, [0; 3], line) }
}

struct Workspace {
    query: Vec<f32>,
    weights: Vec<f32>,
    keys: Vec<f32>,
    products: Vec<f32>,
    logits: Vec<f32>,
}

impl Workspace {
    fn for_threads(scoring: &Scoring, most: usize, logits: usize) -> Result<Vec<Self>> {
        let &Scoring { heads, head_size, .. } = scoring;
        let work = (scoring.rows() * scoring.ranges.longest).saturating_mul(heads + head_size);
        let new = |_| {
            Ok(Self {
                query: zeros(heads * head_size)?,
                weights: zeros(heads)?,
                keys: zeros(PANEL_KEYS * head_size)?,
                products: zeros(heads * PANEL_KEYS)?,
                logits: zeros(logits)?,
            })
        };
        (0..threads::worthwhile(work).min(most)).map(new).collect()
    }

    /// The logits of `keys`, which must be empty or lie within the row's.
    unsafe fn score(&mut self, row: &Row<'_>, keys: Range<usize>) -> &[f32] {
        let &Scoring { heads, head_size, .. } = row.scoring;
        if keys.is_empty() {
            return &[];
        }
        let query = row.scoring.query(row.sequence, row.step);
        let logits = &mut self.logits[..keys.len()];
        let mut scales = [0.0; PANEL_KEYS];
        // SAFETY: the row and its keys exist, and the buffers hold a whole panel.
        unsafe {
            lines::read(&row.scoring.weights, [0, row.index, 0], &mut self.weights);
            for (head, line) in self.query.chunks_exact_mut(head_size).enumerate() {
                let word = (row.scoring.q_scales)
                    .map(|words| words.address_of(row.sequence, row.step, head));
                read_vector(query.window([0, head, 0], [1, 1, head_size]), word, line);
            }
            for (panel, sums) in lines::pieces(keys, PANEL_KEYS).zip(logits.chunks_mut(PANEL_KEYS))
            {
                for (slot, key) in panel.map(|key| row.locate(key)).enumerate() {
                    let word = row.scoring.q_scales.map(|_| key.scale);
                    read_vector(key.values, word, &mut self.keys[slot * head_size..][..head_size]);
                    scales[slot] = if word.is_some() {
                        1.0
                    } else {
                        (key.scale as *const f32).read_unaligned()
                    };
                }
                let (query, keys) = ((&*self.query, [head_size, 1]), (&*self.keys, [head_size, 1]));
                self.products.fill(0.0);
                add_product(
                    [heads, sums.len(), head_size],
                    query,
                    keys,
                    &mut self.products,
                    PANEL_KEYS,
                );
                sums.fill(0.0);
                for (products, weight) in self.products.chunks_exact(PANEL_KEYS).zip(&self.weights)
                {
                    for (sum, &product) in sums.iter_mut().zip(products) {
                        // Unlike `max`, this keeps a NaN.
                        *sum += weight * if product < 0.0 { 0.0 } else { product };
                    }
                }
                sums.iter_mut().zip(&scales).for_each(|(sum, scale)| *sum *= scale);
            }
        }
        logits
    }
}
