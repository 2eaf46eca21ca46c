//! Multi-head latent attention (MLA), over all of a sequence's keys or over chosen ones.

use super::Causal;
use super::job::{
    AttentionJob, Axes, CacheFormat, Heads, JOINED_SIZE, KeyIndex, LATENT_SIZE, ROPE_SIZE,
    SCALED_BYTES, SCALED_ROPE,
};
use super::options::{self, Inputs, Options, shared_methods};
use crate::page_table::Pages;
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, PageTable, Result, Tensor};

/// Multi-head latent attention (MLA) with absorbed projections. All heads share one key of 512
/// latent and 64 RoPE values for each token, and the latent ones are also its value.
///
/// The cache is `[pages, page size, 576]`, perhaps with an axis of one before the last, in the
/// query's type or in E4M3. Or it has 656 bytes a token, for BF16 queries: 512 E4M3 values, an FP32
/// scale for each 128 of them, and 64 BF16 values. Rows are contiguous and aligned to 16 bytes.
///
/// ```
/// use ferrogemm::{LatentAttention, Stream, Tensor, TensorMut, bf16};
///
/// // One query, which picks slot 1 and nothing else.
/// let cache = [f32::NAN, 3.0].map(|value| [bf16::from_f32(value); 576]).concat();
/// let (query, mut out) = ([bf16::ONE; 576], [bf16::ZERO; 512]);
/// let (query, indices) = (Tensor::from_slice(&query, &[1, 1, 576])?, [-1, 1]);
/// let cache = Tensor::from_slice(&cache, &[1, 2, 576])?;
/// LatentAttention::sparse(query, cache, Tensor::from_slice(&indices, &[1, 2])?, 0.07)
///     .run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[1, 1, 512])?)?;
/// assert_eq!(out[0].to_f32(), 3.0);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LatentAttention<'a> {
    query: Tensor<'a>,
    cache: Tensor<'a>,
    query_rope: Option<Tensor<'a>>,
    cache_rope: Option<Tensor<'a>>,
    choice: Choice<'a>,
    counts: Option<Tensor<'a>>,
    options: Options<'a>,
}

/// Which keys the queries see.
#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant)]
enum Choice<'a> {
    Sequences(PageTable<'a>),
    Indices(Tensor<'a>),
}

shared_methods!(LatentAttention);

impl<'a> LatentAttention<'a> {
    /// Over each sequence's keys, as [`PagedAttention`](crate::PagedAttention) is. `query` is
    /// `[batch, heads, 576]` or `[batch, tokens, heads, 576]`. `scale` multiplies the scores, and
    /// has no default because it comes from the head size before absorbing.
    pub fn paged(query: Tensor<'a>, cache: Tensor<'a>, table: PageTable<'a>, scale: f32) -> Self {
        Self::new(query, cache, Choice::Sequences(table), scale).causal(true)
    }

    /// DeepSeek's sparse attention. `query` is `[tokens, heads, 576]`, and each row of `indices`
    /// lists the slots that one token sees, as `page * page size + offset`. Those are the physical
    /// indices of [`IndexerTopK`](crate::IndexerTopK). Any outside the cache, such as -1, stands for
    /// no key. The cache may also be `[slots, 576]`.
    pub fn sparse(query: Tensor<'a>, cache: Tensor<'a>, indices: Tensor<'a>, scale: f32) -> Self {
        Self::new(query, cache, Choice::Indices(indices), scale)
    }

    fn new(query: Tensor<'a>, cache: Tensor<'a>, choice: Choice<'a>, scale: f32) -> Self {
        let options = Options { scale: Some(scale), ..Options::default() };
        Self { query, cache, query_rope: None, cache_rope: None, choice, counts: None, options }
    }

    /// The query's 64 RoPE values, where `query` has only the 512 others.
    pub fn query_rope(self, query_rope: Tensor<'a>) -> Self {
        Self { query_rope: Some(query_rope), ..self }
    }

    /// The same for the cache.
    pub fn cache_rope(self, cache_rope: Tensor<'a>) -> Self {
        Self { cache_rope: Some(cache_rope), ..self }
    }

    /// What every stored value is multiplied by. It is one by default.
    pub fn cache_scale(self, scale: f32) -> Self {
        Self { options: Options { cache_scales: [Some(scale); 2], ..self.options }, ..self }
    }

    /// For paged keys: takes `query` as `[tokens, heads, 576]`, where sequence `i` has the tokens
    /// from `offsets[i]` up to `offsets[i + 1]`. The results of other tokens are left alone.
    pub fn query_offsets(self, offsets: Tensor<'a>) -> Self {
        Self { options: Options { query_offsets: Some(offsets), ..self.options }, ..self }
    }

    /// For paged keys: whether those of later queries are hidden from each. On by default.
    pub fn causal(self, is_causal: bool) -> Self {
        let causal = is_causal.then_some(Causal::BottomRight);
        Self { options: Options { causal, ..self.options }, ..self }
    }

    /// For indices: `[tokens]`, how many of each row count. The others then cost no time.
    pub fn counts(self, counts: Tensor<'a>) -> Self {
        Self { counts: Some(counts), ..self }
    }

    fn value_size(&self) -> usize {
        LATENT_SIZE
    }

    fn job(&self, outputs: options::Outputs<'_>, device: Device) -> Result<AttentionJob> {
        let Self { query, cache, query_rope, cache_rope, counts, .. } = self;
        check::input("query", query, device, options::HALVES)?;
        let axes = match self.choice {
            Choice::Sequences(_) => self.options.cached_axes(query)?,
            Choice::Indices(_) => {
                check::sizes::<3>("query", query, "[tokens, heads, 576]").map(|_| Axes::OneRow)?
            }
        };
        let of_queries = |tensor: &Tensor<'_>| Heads::of(tensor, axes);
        let of_rope = rope_of(("query", query), ("query_rope", query_rope), device, of_queries)?;
        let is_by_slot = matches!(self.choice, Choice::Indices(_));
        let (format, key, key_rope) = latent_keys(query, cache, cache_rope, is_by_slot, device)?;
        let [count, _, size] = key.shape;
        let sequences = self.options.sequences(of_queries(query).shape[0], device)?;
        let (keys, [first, second, third]) = match &self.choice {
            Choice::Sequences(table) => {
                refuse("counts", counts.is_some(), "a page table")?;
                (
                    KeyIndex::Paged(table.validate(sequences, [count, size], device)?),
                    table.tensors(),
                )
            }
            Choice::Indices(indices) => {
                let tensors = [("indices", Some(indices)), ("counts", counts.as_ref()), ("", None)];
                (KeyIndex::Sparse(self.slots(indices, [count, size], device)?), tensors)
            }
        };
        let inputs = Inputs {
            query,
            axes,
            key,
            value: key,
            rope: Some([of_rope, key_rope]),
            sizes: [JOINED_SIZE, LATENT_SIZE],
            format,
            sequences,
            keys,
            others: &[
                ("cache", Some(cache)),
                ("query_rope", query_rope.as_ref()),
                ("cache_rope", cache_rope.as_ref()),
                first,
                second,
                third,
            ],
        };
        self.options.job(inputs, outputs, device)
    }

    fn slots(
        &self,
        indices: &Tensor<'_>,
        [count, size]: [usize; 2],
        device: Device,
    ) -> Result<Pages> {
        refuse("query_offsets", self.options.query_offsets.is_some(), "indices")?;
        refuse("causal", self.options.causal.is_some(), "indices")?;
        refuse("window", self.options.window.is_some(), "indices")?;
        let tokens = self.query.shape()[0];
        check::input("indices", indices, device, check::INDICES)?;
        let [_, listed] = check::sizes("indices", indices, "[tokens, k]")?;
        check::shape("indices", indices, &[tokens, listed])?;
        if let Some(counts) = &self.counts {
            check::input("counts", counts, device, check::INDICES)?;
            check::shape("counts", counts, &[tokens])?;
        }
        // A larger `i64` index would be narrowed to a slot of such a cache.
        if count * size > check::MAX_AXIS {
            let expected = format!("at most {} slots", check::MAX_AXIS);
            return Err(check::wrong_shape("cache", expected, &self.cache));
        }
        Ok(Pages {
            table: Matrices::of(indices),
            listed: if count * size == 0 { 0 } else { listed },
            offsets: None,
            lengths: self.counts.as_ref().map(Matrices::of),
            size: size.max(1),
            count,
        })
    }
}

/// A cache's format, its latent values and those with RoPE.
/// With `is_by_slot` it may lack the axis of pages.
pub(crate) fn latent_keys(
    query: &Tensor<'_>,
    cache: &Tensor<'_>,
    cache_rope: &Option<Tensor<'_>>,
    is_by_slot: bool,
    device: Device,
) -> Result<(CacheFormat, Heads, Heads)> {
    let rank = cache.shape().len();
    match (cache.shape(), is_by_slot) {
        ([_, _, _] | [_, _, 1, _], _) | ([_, _], true) => {}
        _ => return Err(check::wrong_shape("cache", "shape [pages, page size, 576]", cache)),
    }
    let heads_of = |tensor: &Tensor<'_>| match rank {
        2 => Heads::of(tensor, Axes::HeadsFirst(1)).with_axes_swapped(0, 2),
        3 => Heads::of(tensor, Axes::HeadsFirst(2)).with_axes_swapped(0, 1),
        _ => Heads::of(tensor, Axes::RowsFirst(3)),
    };
    let is_bytes = [DType::U8, DType::E4M3].contains(&cache.dtype());
    if !(is_bytes && options::last_size(cache) == SCALED_BYTES) {
        let format = options::check_cache(("cache", cache), query, device)?;
        let rope = rope_of(("cache", cache), ("cache_rope", cache_rope), device, heads_of)?;
        cache_rope.iter().try_for_each(|rope| options::check_vectors(("cache_rope", rope)))?;
        return Ok((format, heads_of(cache), rope));
    }
    check::input("cache", cache, device, &[DType::U8, DType::E4M3])?;
    options::check_vectors(("cache", cache))?;
    refuse("cache_rope", cache_rope.is_some(), "a cache of 656 bytes a token")?;
    if query.dtype() != DType::BF16 {
        let taken = "bf16 with a cache of 656 bytes a token";
        return Err(Error::unsupported(query.name_or("query"), taken, "type f16"));
    }
    let key = Heads { dtype: DType::E4M3, ..heads_of(cache) };
    if key.strides.iter().any(|stride| !stride.is_multiple_of(size_of::<f32>())) {
        let found = format!("strides {:?}", cache.strides());
        return Err(Error::invalid(cache.name_or("cache"), "tokens 4n bytes apart", found));
    }
    let strides = key.strides.map(|stride| stride / DType::BF16.size());
    let rope = Heads { dtype: DType::BF16, strides, ..key.skipping(SCALED_ROPE) };
    Ok((CacheFormat::ScaledFp8, key, rope))
}

/// The RoPE values that are given apart, or else follow the latent ones.
fn rope_of(
    (name, latent): (&'static str, &Tensor<'_>),
    (rope_name, rope): (&'static str, &Option<Tensor<'_>>),
    device: Device,
    heads_of: impl Fn(&Tensor<'_>) -> Heads,
) -> Result<Heads> {
    let size = if rope.is_some() { LATENT_SIZE } else { JOINED_SIZE };
    if options::last_size(latent) != size {
        let expected = format!("a last axis of {JOINED_SIZE}, or of {LATENT_SIZE} with RoPE apart");
        return Err(check::wrong_shape(name, expected, latent));
    }
    let Some(rope) = rope else { return Ok(heads_of(latent).skipping(LATENT_SIZE)) };
    check::input(rope_name, rope, device, &[latent.dtype()])?;
    let rows = &latent.shape()[..latent.shape().len() - 1];
    if rope.shape().split_last() != Some((&ROPE_SIZE, rows)) {
        check::shape(rope_name, rope, &[rows, &[ROPE_SIZE]].concat())?;
    }
    Ok(heads_of(rope))
}

fn refuse(option: &'static str, is_given: bool, beside: &str) -> Result<()> {
    match is_given {
        true => Err(Error::invalid(option, format!("none with {beside}"), "one")),
        false => Ok(()),
    }
}
