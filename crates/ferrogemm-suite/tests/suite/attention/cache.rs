//! Sequences scattered over a paged cache, with NaN in every slot that no query sees.

use ferrogemm::DType::{E4M3, I32, U8};
use ferrogemm::{DType, PageTable, Stream, Tensor, bf16};
use ferrogemm_suite::{Array, Layout, Placed, Rng};

use super::case::{Case, JOINED, LATENT, Sequence};

const SCALED_BYTES: usize = 656;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    Half,
    Fp8,
    /// MLA's 656 bytes a token.
    ScaledFp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Dense,
    Csr,
    /// Without last-page lengths, so for sequences that fill their pages.
    CsrOfFullPages,
    Indices {
        has_counts: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Cache {
    pub page_size: usize,
    pub table: Table,
    pub index_type: DType,
    pub stored: Stored,
    /// HND. In MLA, whether the cache has an axis of one head.
    pub heads_first: bool,
    /// Whether each page holds its keys and then its values. In MLA, whether RoPE is joined.
    pub is_joined: bool,
}

impl Cache {
    pub fn new(page_size: usize, table: Table) -> Self {
        let stored = Stored::Half;
        Self { page_size, table, index_type: I32, stored, heads_first: false, is_joined: true }
    }
}

/// A cache and its table on a device.
pub struct PlacedCache {
    table: Table,
    memories: Vec<Placed>,
    views: Vec<View>,
    /// The page numbers, or the indices.
    pub entries: Placed,
    offsets: Placed,
    pub lengths: Placed,
}

/// Some columns of every key, as `[pages, page size, heads, columns]`.
struct View {
    memory: usize,
    offset: usize,
    shape: [usize; 4],
    strides: [usize; 4],
    /// Those that the call is given, in its order.
    axes: &'static [usize],
}

impl PlacedCache {
    pub fn new(stream: &Stream, case: &Case, cache: Cache, sequences: &[Sequence]) -> Self {
        let (size, rng) = (cache.page_size, &mut Rng::with_seed(sequences.len() as u64));
        let page_counts = sequences.iter().map(|sequence| sequence.lengths()[1].div_ceil(size));
        // Wild page numbers are clamped to the first page or the last, so those stay unused.
        let count = page_counts.clone().sum::<usize>() + 2;
        let mut free: Vec<_> = (1..count - 1).collect();
        rng.shuffle(&mut free);
        let pages: Vec<_> = page_counts.map(|pages| free.split_off(free.len() - pages)).collect();

        let (mut images, views) = blank(case, cache, count);
        let beyond = if cache.index_type == I32 { 2147483647.0 } else { 4294967297.0 };
        let junk = [-1.0, (count * size) as f64, -1.0, beyond, -beyond, -7.0];
        let mut junk = || rng.choice(junk).unwrap();
        let mut rows = Vec::new();
        for (sequence, pages) in sequences.iter().zip(&pages) {
            let first_seen = case.visible(sequence.lengths(), 0).start;
            for &key in sequence.picks[first_seen..].iter().flatten() {
                for head in 0..case.heads[1] {
                    for (view, row) in views.iter().zip(stored_rows(cache, sequence, key, head)) {
                        let [page, slot, of_head, _] = view.strides;
                        let at = pages[key / size] * page + key % size * slot + head * of_head;
                        images[view.memory].values[view.offset + at..][..row.len()]
                            .copy_from_slice(&row);
                    }
                }
            }
            let entries: Vec<_> = if case.is_sparse() {
                let slot = |key: usize| pages[key / size] * size + key % size;
                sequence.picks.iter().map(|pick| pick.map(slot)).collect()
            } else {
                let freed = first_seen / size;
                (0..pages.len()).map(|index| (index >= freed).then(|| pages[index])).collect()
            };
            let entries = entries.iter().map(|entry| entry.map_or_else(&mut junk, |at| at as f64));
            rows.push(entries.collect::<Vec<_>>());
        }

        let mut lengths: Vec<_> = sequences.iter().map(|s| s.lengths()[1] as f64).collect();
        let mut offsets = vec![1.0];
        rows.iter().for_each(|row| offsets.push(offsets.last().unwrap() + row.len() as f64));
        let shape = if let Table::Csr | Table::CsrOfFullPages = cache.table {
            // That of a sequence without pages is then one whole page.
            lengths.iter_mut().for_each(|keys| *keys = (*keys - 1.0).rem_euclid(size as f64) + 1.0);
            rows.insert(0, vec![0.0]);
            vec![*offsets.last().unwrap() as usize]
        } else {
            let width = rows.iter().map(Vec::len).max().unwrap_or(0) + 1;
            match cache.table {
                Table::Indices { has_counts: false } => {
                    rows.iter_mut().for_each(|row| row.resize(width, -1.0));
                }
                Table::Indices { .. } => rows.iter_mut().for_each(|row| row.resize(width, 0.0)),
                _ => rows.iter_mut().for_each(|row| row.resize_with(width, &mut junk)),
            }
            vec![rows.len(), width]
        };
        let place = |shape, values, layout| {
            Placed::input(stream, &Array { dtype: cache.index_type, shape, values }, layout)
        };
        Self {
            table: cache.table,
            memories: images
                .iter()
                .map(|image| Placed::input(stream, image, Layout::ROWS))
                .collect(),
            views,
            entries: place(shape, rows.concat(), case.layouts[1]),
            offsets: place(vec![offsets.len()], offsets, case.layouts[2]),
            lengths: place(vec![lengths.len()], lengths, case.layouts[2]),
        }
    }

    /// The keys and the values. In MLA, the cache and perhaps its RoPE.
    pub fn tensors(&self) -> Vec<Tensor<'_>> {
        let tensor = |view: &View| {
            let [shape, strides] = [view.shape, view.strides]
                .map(|all| view.axes.iter().map(|&axis| all[axis]).collect::<Vec<_>>());
            self.memories[view.memory].tensor().as_strided(view.offset, &shape, &strides).unwrap()
        };
        self.views.iter().map(tensor).collect()
    }

    pub fn page_table(&self) -> PageTable<'_> {
        let [entries, offsets, lengths] =
            [&self.entries, &self.offsets, &self.lengths].map(Placed::tensor);
        match self.table {
            Table::Dense => PageTable::dense(entries, lengths),
            table => PageTable::csr(offsets, entries, (table == Table::Csr).then_some(lengths)),
        }
    }
}

/// The memories of a cache of `count` pages, and the tensors in them.
fn blank(case: &Case, cache: Cache, count: usize) -> (Vec<Array>, Vec<View>) {
    let (dtype, widths) = match cache.stored {
        Stored::ScaledFp8 => (U8, vec![SCALED_BYTES]),
        stored => (
            if stored == Stored::Fp8 { E4M3 } else { case.dtype },
            match (case.is_latent(), cache.is_joined) {
                (true, true) => vec![JOINED],
                (true, false) => vec![LATENT, JOINED - LATENT],
                (false, _) => vec![case.head_size, case.value_size()],
            },
        ),
    };
    let axes: &[usize] = match (case.is_latent(), cache.heads_first) {
        (true, false) if case.is_sparse() && cache.page_size == 1 => &[0, 3],
        (true, false) => &[0, 1, 3],
        (false, true) => &[0, 2, 1, 3],
        _ => &[0, 1, 2, 3],
    };
    let (size, heads) = (cache.page_size, case.heads[1]);
    let (mut images, mut views) = (Vec::new(), Vec::new());
    for widths in widths.chunks(if cache.is_joined { 2 } else { 1 }) {
        let (page, mut offset) = (size * heads * widths.iter().sum::<usize>(), 0);
        for &width in widths {
            let strides = match cache.heads_first {
                true => [page, width, size * width, 1],
                false => [page, heads * width, width, 1],
            };
            let shape = [count, size, heads, width];
            views.push(View { memory: images.len(), offset, shape, strides, axes });
            offset += size * heads * width;
        }
        images.push(Array {
            dtype,
            shape: vec![count * page],
            values: vec![f64::NAN; count * page],
        });
    }
    (images, views)
}

/// What each view holds of one key.
fn stored_rows(cache: Cache, sequence: &Sequence, key: usize, head: usize) -> [Vec<f64>; 2] {
    let [row, value, scales] =
        [&sequence.key, &sequence.value, &sequence.key_scales].map(|array| array.row(key, head));
    if cache.stored == Stored::ScaledFp8 {
        let (latent, rope) = row.split_at(LATENT);
        let bytes = (latent.iter().map(|&value| ferrogemm::E4M3::from_f32(value as f32).to_bits()))
            .chain(scales.iter().flat_map(|&scale| (scale as f32).to_le_bytes()))
            .chain(rope.iter().flat_map(|&value| bf16::from_f64(value).to_le_bytes()));
        return [bytes.map(f64::from).collect(), Vec::new()];
    }
    let is_rope_apart = row.len() == JOINED && !cache.is_joined;
    <[_; 2]>::from(if is_rope_apart { row.split_at(LATENT) } else { (row, value) }).map(Vec::from)
}
