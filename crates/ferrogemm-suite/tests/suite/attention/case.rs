//! One attention call, and its data apart from any layout.

use std::ops::Range;

use ferrogemm::DType::{BF16, E4M3, F16, F32};
use ferrogemm::internals::AttentionTiling;
use ferrogemm::{Causal, DType};
use ferrogemm_suite::{Array, Data, Layout, Rng};

use super::cache::{Cache, Stored, Table};

/// The latent values of an MLA key, and those with its RoPE.
pub const LATENT: usize = 512;
pub const JOINED: usize = 576;
/// The values that share a scale in [`Stored::ScaledFp8`].
const SCALED: usize = 128;

#[derive(Clone, Debug)]
pub struct Case {
    pub dtype: DType,
    /// Of the queries and keys. [`JOINED`] means MLA.
    pub head_size: usize,
    /// Of queries, and of keys.
    pub heads: [usize; 2],
    /// Queries and keys of each sequence. A sparse one has one query, and so many indices.
    pub lengths: Vec<[usize; 2]>,
    /// Whether offsets divide the sequences, instead of a batch axis.
    pub is_ragged: bool,
    pub cache: Option<Cache>,
    pub causal: Option<Causal>,
    pub scale: Option<f32>,
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
    /// The type of the sinks.
    pub sinks: Option<DType>,
    pub lse_base2: bool,
    /// Of the query, key, value and both outputs. With a cache, the middle two are the table's.
    pub layouts: [Layout; 4],
    pub tiling: Option<AttentionTiling>,
}

/// Each tensor is `[tokens, heads, size]`, and holds what is stored.
#[derive(Clone)]
pub struct Sequence {
    pub query: Array,
    pub key: Array,
    /// Without elements in MLA.
    pub value: Array,
    /// Those of [`Stored::ScaledFp8`], and otherwise without elements.
    pub key_scales: Array,
    /// The key at each place in the sequence. Only sparse ones skip or repeat any.
    pub picks: Vec<Option<usize>>,
}

impl Sequence {
    pub fn lengths(&self) -> [usize; 2] {
        [self.query.shape[0], self.key.shape[0]]
    }
}

impl Case {
    pub fn ragged(head_size: usize, lengths: &[[usize; 2]]) -> Self {
        Self {
            dtype: F16,
            head_size,
            heads: [1, 1],
            lengths: lengths.to_vec(),
            is_ragged: true,
            cache: None,
            causal: None,
            scale: None,
            window: None,
            soft_cap: None,
            sinks: None,
            lse_base2: false,
            layouts: [Layout::ROWS; 4],
            tiling: None,
        }
    }

    pub fn dense(head_size: usize, lengths: [usize; 2]) -> Self {
        Self::ragged(head_size, &[]).batch(1, lengths)
    }

    /// BF16 in a cache, without sequences yet.
    pub fn paged(head_size: usize, heads: [usize; 2], cache: Cache) -> Self {
        let is_sparse = matches!(cache.table, Table::Indices { .. });
        let causal = (!is_sparse).then_some(Causal::BottomRight);
        Self { dtype: BF16, heads, cache: Some(cache), causal, ..Self::ragged(head_size, &[]) }
    }

    pub fn latent(heads: usize, cache: Cache) -> Self {
        Self { scale: Some(0.05), ..Self::paged(JOINED, [heads, 1], cache) }
    }

    /// With a batch of equal sequences.
    pub fn batch(&self, batch: usize, lengths: [usize; 2]) -> Self {
        self.decoding(lengths[0], &vec![lengths[1]; batch])
    }

    /// With a batch of sequences that have `tokens` queries each.
    pub fn decoding(&self, tokens: usize, keys: &[usize]) -> Self {
        let lengths = keys.iter().map(|&keys| [tokens, keys]).collect();
        Self { lengths, is_ragged: false, ..self.clone() }
    }

    /// With ragged sequences.
    pub fn mixing(&self, lengths: &[[usize; 2]]) -> Self {
        Self { lengths: lengths.to_vec(), is_ragged: true, ..self.clone() }
    }

    pub fn is_latent(&self) -> bool {
        self.head_size == JOINED
    }

    pub fn is_sparse(&self) -> bool {
        matches!(self.cache, Some(Cache { table: Table::Indices { .. }, .. }))
    }

    pub fn value_size(&self) -> usize {
        match self.head_size {
            JOINED => LATENT,
            192 => 128,
            size => size,
        }
    }

    pub fn stored(&self) -> Stored {
        self.cache.map_or(Stored::Half, |cache| cache.stored)
    }

    /// What the stored keys and values are multiplied by.
    pub fn cache_scales(&self) -> [f32; 2] {
        match self.stored() {
            Stored::Fp8 if self.is_latent() => [0.7; 2],
            Stored::Fp8 => [0.7, -0.9],
            Stored::Half | Stored::ScaledFp8 => [1.0; 2],
        }
    }

    /// Among the first four heads' are one that is absent and one that outweighs every key.
    pub fn sink(&self, head: usize) -> f64 {
        let sinks = [1.5, f64::NEG_INFINITY, 8.0, -2.25, 3.0];
        self.sinks.map_or(f64::NEG_INFINITY, |_| sinks[head % sinks.len()])
    }

    /// The places in a sequence of these `lengths` that one of its queries sees.
    pub fn visible(&self, [queries, keys]: [usize; 2], query: usize) -> Range<usize> {
        let end = match self.causal {
            None => keys,
            Some(Causal::TopLeft) => query + 1,
            Some(_) => (keys + query + 1).saturating_sub(queries),
        };
        self.window.map_or(0, |window| end.saturating_sub(window)).min(keys)..end.min(keys)
    }

    pub fn generate(&self) -> Vec<Sequence> {
        let rng = &mut Rng::with_seed(0);
        let stored = if self.stored() == Stored::Half { self.dtype } else { E4M3 };
        let value_size = if self.is_latent() { 0 } else { self.value_size() };
        let scales = if self.stored() == Stored::ScaledFp8 { LATENT / SCALED } else { 0 };
        let sequence = |&[queries, keys]: &[usize; 2]| {
            let mut random =
                |dtype, shape: [_; 3]| Array::random(dtype, &shape, Data::Gaussian, rng);
            Sequence {
                query: random(self.dtype, [queries, self.heads[0], self.head_size]),
                key: random(stored, [keys, self.heads[1], self.head_size]),
                value: random(stored, [keys, self.heads[1], value_size]),
                key_scales: Array::from_fn(F32, &[keys, 1, scales], |_| 0.25 + rng.f64()),
                picks: self.picks(keys, rng),
            }
        };
        self.lengths.iter().map(sequence).collect()
    }

    fn picks(&self, keys: usize, rng: &mut Rng) -> Vec<Option<usize>> {
        if !self.is_sparse() {
            return (0..keys).map(Some).collect();
        }
        // A run of absent keys that covers whole tiles, at the start or further on.
        let start = if rng.bool() { 0 } else { rng.usize(..=keys) };
        let gap = start..start + if keys > 150 { 130 } else { 0 };
        let pick = |place| match rng.u8(..8) {
            _ if gap.contains(&place) => None,
            0 => None,
            1 => Some(rng.usize(..keys)),
            _ => Some(place),
        };
        (0..keys).map(pick).collect()
    }

    /// The keys and values that the stored ones stand for, unrounded.
    pub fn dequantize(&self, sequence: &Sequence) -> [Array; 2] {
        let mut arrays = [sequence.key.clone(), sequence.value.clone()];
        for (array, scale) in arrays.iter_mut().zip(self.cache_scales()) {
            if scale != 1.0 {
                array.values.iter_mut().for_each(|value| *value *= f64::from(scale));
            }
        }
        let scales = sequence.key_scales.values.chunks(LATENT / SCALED);
        for (key, scales) in arrays[0].values.chunks_mut(JOINED).zip(scales) {
            for (values, scale) in key.chunks_mut(SCALED).zip(scales) {
                values.iter_mut().for_each(|value| *value *= scale);
            }
        }
        arrays
    }
}
