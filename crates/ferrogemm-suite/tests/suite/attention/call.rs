//! Lays a case's sequences out on a device, makes the call and gathers its results.

use ferrogemm::DType::{F32, I32};
use ferrogemm::{Attention, LatentAttention, PagedAttention, Stream, Tensor};
use ferrogemm_suite::{Array, Placed, forcing};

use super::cache::{PlacedCache, Stored, Table};
use super::case::{Case, JOINED, LATENT, Sequence};

/// Ragged tensors have this many tokens of NaN before the first sequence and after the last.
pub const MARGIN: usize = 3;

/// One sequence's output and log-sum-exp, both as `[tokens, heads, size]`.
pub type Results = [Array; 2];

/// How the queries, or the keys outside a cache, of all sequences share a tensor.
struct Packing {
    heads: usize,
    offsets: Vec<usize>,
    is_ragged: bool,
    /// Whether the three axes are `[batch * heads, tokens, size]`, not `[all tokens, heads, size]`.
    heads_first: bool,
}

impl Packing {
    /// Of the queries for side 0, and of the keys for side 1.
    fn new(case: &Case, sequences: &[Sequence], side: usize) -> Self {
        let Case { is_ragged, heads, .. } = *case;
        let mut offsets = vec![if is_ragged { MARGIN } else { 0 }];
        sequences.iter().for_each(|s| offsets.push(offsets.last().unwrap() + s.lengths()[side]));
        let heads_first = !is_ragged && case.cache.is_none();
        Self { heads: heads[side], offsets, is_ragged, heads_first }
    }

    /// The batch and the length, unless it is ragged.
    fn batch(&self) -> [usize; 2] {
        [self.offsets.len() - 1, *self.offsets.get(1).unwrap_or(&1)]
    }

    fn shape(&self, size: usize) -> [usize; 3] {
        let ([batch, length], end) = (self.batch(), self.offsets.last().unwrap());
        match self.heads_first {
            true => [batch * self.heads, length, size],
            false => [end + self.offsets[0], self.heads, size],
        }
    }

    /// Where each row of a sequence lies.
    fn rows(&self, sequence: usize) -> impl Iterator<Item = usize> {
        let [start, end] = [sequence, sequence + 1].map(|index| self.offsets[index]);
        let (heads, heads_first) = (self.heads, self.heads_first);
        (0..(end - start) * heads).map(move |row| match heads_first {
            true => start * heads + row % heads * (end - start) + row / heads,
            false => start * heads + row,
        })
    }

    fn pack<'a>(&self, mut whole: Array, parts: impl Iterator<Item = &'a Array>) -> Array {
        let size = whole.shape[2];
        for (sequence, part) in parts.enumerate() {
            for (at, row) in self.rows(sequence).zip(part.values.chunks(size)) {
                whole.values[at * size..][..size].copy_from_slice(row);
            }
        }
        whole
    }

    /// Leaves NaN in the sequence's place.
    fn take(&self, whole: &mut Array, sequence: usize) -> Array {
        let (size, mut values) = (*whole.shape.get(2).unwrap_or(&1), Vec::new());
        for at in self.rows(sequence) {
            let row = &mut whole.values[at * size..][..size];
            values.extend_from_slice(row);
            row.fill(f64::NAN);
        }
        let tokens = self.offsets[sequence + 1] - self.offsets[sequence];
        Array { dtype: whole.dtype, shape: vec![tokens, self.heads, size], values }
    }

    /// The shape and strides that give a tensor its batch axis back. One token needs no axis.
    fn unfolded(&self, tensor: &Tensor<'_>) -> [Vec<usize>; 2] {
        let (mut shape, mut strides) = (tensor.shape().to_vec(), tensor.strides().to_vec());
        let [batch, length] = self.batch();
        if self.heads_first || !(self.is_ragged || length == 1) {
            let inner = if self.heads_first { self.heads } else { length };
            shape.splice(..1, [batch, inner]);
            strides.insert(0, inner * strides[0]);
        }
        [shape, strides]
    }

    fn unfold<'a>(&self, placed: &'a Placed) -> Tensor<'a> {
        let [shape, strides] = self.unfolded(&placed.tensor());
        placed.tensor().as_strided(0, &shape, &strides).unwrap()
    }
}

/// An MLA query's latent values and its RoPE.
fn split_rope(query: Tensor<'_>) -> [Tensor<'_>; 2] {
    let (rows, strides) = (query.shape().split_last().unwrap().1, query.strides());
    let start = if rows.contains(&0) { 0 } else { LATENT * strides[rows.len()] };
    [(0, LATENT), (start, JOINED - LATENT)]
        .map(|(offset, size)| query.as_strided(offset, &[rows, &[size]].concat(), strides).unwrap())
}

impl Case {
    /// The sequences need not be those of `lengths`.
    pub fn run(&self, stream: &Stream, sequences: &[Sequence]) -> Vec<Results> {
        let packings @ [queries, keys] = &[0, 1].map(|side| Packing::new(self, sequences, side));
        let place = |index: usize, size, part: fn(&Sequence) -> &Array| {
            let packing = &packings[index.min(1)];
            let whole = Array::filled(self.dtype, &packing.shape(size), f64::NAN);
            let whole = packing.pack(whole, sequences.iter().map(part));
            Placed::input(stream, &whole, self.layouts[index])
        };
        let query = place(0, self.head_size, |sequence| &sequence.query);
        let query = queries.unfold(&query);
        let [query_offsets, key_offsets] = [0, 1].map(|side| {
            let (offsets, dtype) =
                (&packings[side].offsets, self.cache.map_or(I32, |c| c.index_type));
            let array = Array::from_fn(dtype, &[offsets.len()], |index| offsets[index] as f64);
            Placed::input(stream, &array, self.layouts[side])
        });
        let sinks = Array::from_fn(self.sinks.unwrap_or(F32), &self.heads[..1], |h| self.sink(h));
        let sinks = Placed::input(stream, &sinks, self.layouts[0]);
        let mut outputs = [(self.dtype, 3), (F32, 2)].map(|(dtype, rank)| {
            Placed::blank(stream, dtype, &queries.shape(self.value_size())[..rank], self.layouts[3])
        });
        let [out, lse] = outputs.each_mut().map(|output| {
            let [shape, strides] = queries.unfolded(&output.tensor());
            output.tensor_mut().as_strided(0, &shape, &strides).unwrap()
        });

        // The three builders share these methods, but no trait.
        macro_rules! finish {
            ($call:expr) => {{
                let call = $call.lse_base2(self.lse_base2);
                let call = self.window.map_or(call, |keys| call.window(keys));
                let call = self.soft_cap.map_or(call, |cap| call.soft_cap(cap));
                let call = self.sinks.map_or(call, |_| call.sinks(sinks.tensor()));
                call.run_with_lse(&forcing(stream, self.tiling), out, lse).unwrap()
            }};
        }
        let offsets = self.is_ragged.then(|| query_offsets.tensor());
        if let Some(cache) = self.cache {
            let placed = PlacedCache::new(stream, self, cache, sequences);
            let (tensors, table) = (placed.tensors(), placed.page_table());
            let ([key_scale, value_scale], is_causal) =
                (self.cache_scales(), self.causal.is_some());
            let has_scales = cache.stored == Stored::Fp8;
            if self.is_latent() {
                let ([latent, rope], scale) = (split_rope(query), self.scale.unwrap());
                let query = if cache.is_joined { query } else { latent };
                let call = match cache.table {
                    Table::Indices { has_counts } => {
                        let indices = placed.entries.tensor();
                        let call = LatentAttention::sparse(query, tensors[0], indices, scale);
                        if has_counts { call.counts(placed.lengths.tensor()) } else { call }
                    }
                    _ => LatentAttention::paged(query, tensors[0], table, scale).causal(is_causal),
                };
                let call = if cache.is_joined { call } else { call.query_rope(rope) };
                let call = tensors.get(1).map_or(call, |&rope| call.cache_rope(rope));
                let call = if has_scales { call.cache_scale(key_scale) } else { call };
                finish!(offsets.map_or(call, |offsets| call.query_offsets(offsets)));
            } else {
                let call = PagedAttention::new(query, tensors[0], tensors[1], table);
                let call = call.heads_first(cache.heads_first).causal(is_causal);
                let call = self.scale.map_or(call, |scale| call.scale(scale));
                let call =
                    if has_scales { call.cache_scales(key_scale, value_scale) } else { call };
                finish!(offsets.map_or(call, |offsets| call.query_offsets(offsets)));
            }
        } else {
            let key = place(1, self.head_size, |sequence| &sequence.key);
            let value = place(2, self.value_size(), |sequence| &sequence.value);
            let call = Attention::new(query, keys.unfold(&key), keys.unfold(&value));
            let call = self.causal.map_or(call, |causal| call.causal(causal));
            let call = self.scale.map_or(call, |scale| call.scale(scale));
            finish!(offsets.map_or(call, |offsets| call.ragged(offsets, key_offsets.tensor())));
        }

        let mut outputs = outputs.each_ref().map(Placed::read);
        let take = |sequence| outputs.each_mut().map(|whole| queries.take(whole, sequence));
        let results = (0..sequences.len()).map(take).collect();
        for output in outputs {
            let written = output.values.iter().position(|value| !value.is_nan());
            assert_eq!(
                written.map(|at| output.position(at)),
                None,
                "written outside every sequence"
            );
        }
        results
    }
}
