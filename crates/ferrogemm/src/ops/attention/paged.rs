//! Attention over a paged cache of keys and values.

use super::Causal;
use super::job::{AttentionJob, Axes, Heads, KeyIndex};
use super::options::{self, Inputs, Options, shared_methods};
use crate::tensor::check;
use crate::{Device, PageTable, Result, Tensor};

/// [`Attention`](crate::Attention) over a paged cache, for decoding, speculation, prefill and
/// batches that mix them.
///
/// The cache already holds the queries' own keys, which are the last of their sequence. A query that
/// sees no key gets zeros. Slots that no query sees may hold anything.
///
/// ```
/// use ferrogemm::{PageTable, PagedAttention, Stream, Tensor, TensorMut, f16};
///
/// // Two pages of two slots. The one sequence has the first slot of page 1.
/// let cache = [0.0, 0.0, 3.0, f32::NAN].map(|value| [f16::from_f32(value); 64]).concat();
/// let cache = Tensor::from_slice(&cache, &[2, 2, 1, 64])?;
/// let table = PageTable::dense(Tensor::from_slice(&[1], &[1, 1])?, Tensor::from_slice(&[1], &[1])?);
/// let (query, mut out) = ([f16::ONE; 64], [f16::ZERO; 64]);
/// PagedAttention::new(Tensor::from_slice(&query, &[1, 1, 64])?, cache, cache, table)
///     .run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[1, 1, 64])?)?;
/// assert_eq!(out[0].to_f32(), 3.0);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PagedAttention<'a> {
    query: Tensor<'a>,
    key_cache: Tensor<'a>,
    value_cache: Tensor<'a>,
    table: PageTable<'a>,
    heads_first: bool,
    options: Options<'a>,
}

shared_methods!(PagedAttention);

impl<'a> PagedAttention<'a> {
    /// `query` is `[batch, heads, head size]` or `[batch, tokens, heads, head size]`, in FP16 or
    /// BF16. The caches are `[pages, page size, key heads, head size]`, in that type or in E4M3.
    /// They may have any strides that keep rows contiguous and aligned to 16 bytes.
    pub fn new(
        query: Tensor<'a>,
        key_cache: Tensor<'a>,
        value_cache: Tensor<'a>,
        table: PageTable<'a>,
    ) -> Self {
        let options = Options { causal: Some(Causal::BottomRight), ..Options::default() };
        Self { query, key_cache, value_cache, table, heads_first: false, options }
    }

    /// Whether the caches are `[pages, key heads, page size, head size]` (HND). Off by default.
    pub fn heads_first(self, heads_first: bool) -> Self {
        Self { heads_first, ..self }
    }

    /// Takes `query` as `[tokens, heads, head size]`, where sequence `i` has the tokens from
    /// `offsets[i]` up to `offsets[i + 1]`. The results of other tokens are left alone.
    pub fn query_offsets(self, offsets: Tensor<'a>) -> Self {
        Self { options: Options { query_offsets: Some(offsets), ..self.options }, ..self }
    }

    /// Multiplies the scores. By default it is one over the square root of the head size.
    pub fn scale(self, scale: f32) -> Self {
        Self { options: Options { scale: Some(scale), ..self.options }, ..self }
    }

    /// What the stored keys and the stored values are multiplied by. Both are one by default.
    pub fn cache_scales(self, key_scale: f32, value_scale: f32) -> Self {
        let cache_scales = [Some(key_scale), Some(value_scale)];
        Self { options: Options { cache_scales, ..self.options }, ..self }
    }

    /// Whether the keys of later queries are hidden from each. On by default.
    pub fn causal(self, is_causal: bool) -> Self {
        let causal = is_causal.then_some(Causal::BottomRight);
        Self { options: Options { causal, ..self.options }, ..self }
    }

    fn value_size(&self) -> usize {
        options::last_size(&self.value_cache)
    }

    fn job(&self, outputs: options::Outputs<'_>, device: Device) -> Result<AttentionJob> {
        let Self { query, key_cache, value_cache, table, .. } = self;
        let caches = [("key_cache", key_cache), ("value_cache", value_cache)];
        check::input("query", query, device, options::HALVES)?;
        let axes = self.options.cached_axes(query)?;
        let format = options::check_cache(caches[0], query, device)?;
        check::input("value_cache", value_cache, device, &[key_cache.dtype()])?;
        options::check_vectors(caches[1])?;
        options::check_keys(query, 4, caches)?;
        let cache_axes = if self.heads_first { Axes::HeadsFirst(3) } else { Axes::RowsFirst(3) };
        let [key, value] = [key_cache, value_cache].map(|cache| Heads::of(cache, cache_axes));
        let ([batch, heads, _], [count, key_heads, size]) =
            (Heads::of(query, axes).shape, key.shape);
        options::check_heads(query, heads, key_heads, caches)?;
        let sequences = self.options.sequences(batch, device)?;
        let [pages, offsets, lengths] = table.tensors();
        let [key_cache, value_cache] = caches.map(|(name, cache)| (name, Some(cache)));
        let inputs = Inputs {
            query,
            axes,
            key,
            value,
            rope: None,
            sizes: [options::last_size(query), self.value_size()],
            format,
            sequences,
            keys: KeyIndex::Paged(table.validate(sequences, [count, size], device)?),
            others: &[key_cache, value_cache, pages, offsets, lengths],
        };
        self.options.job(inputs, outputs, device)
    }
}
