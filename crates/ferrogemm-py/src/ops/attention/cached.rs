//! Attention over caches: `paged_attention`, `mla_attention` and `sparse_attention`.

use ferrogemm::{LatentAttention, PagedAttention};
use pyo3::prelude::*;

use super::{Shared, number};
use crate::call::{Call, Gradients, Object};
use crate::error::Result;
use crate::options::{Given, choice, flag};

/// Whether each has its heads first.
const LAYOUTS: &[(&str, bool)] = &[("NHD", false), ("HND", true)];

/// Attention over a paged cache, for decoding, speculation, prefill and batches that mix them.
///
/// `query` is [batch, heads, head size] or [batch, tokens, heads, head size], or with
/// `query_offsets` [tokens, heads, head size]. The caches are [pages, page size, key heads, head
/// size], or in the layout "HND" [pages, key heads, page size, head size]. They have the query's
/// type or E4M3, are multiplied by `key_scale` and `value_scale`, and already hold the queries' own
/// keys, as the last of each sequence. The other options are those of `attention`.
#[pyfunction]
#[pyo3(signature = (
    query, key_cache, value_cache, page_table, *, query_offsets=None, layout=None, is_causal=None,
    scale=None, key_scale=None, value_scale=None, window=None, soft_cap=None, sinks=None,
    return_lse=None, lse_base2=None, out=None, settings=None
))]
#[pyo3(
    text_signature = "(query, key_cache, value_cache, page_table, *, query_offsets=None, layout='NHD', is_causal=True, scale=None, key_scale=1.0, value_scale=1.0, window=None, soft_cap=None, sinks=None, return_lse=False, lse_base2=False, out=None, settings=None)"
)]
pub fn paged_attention<'py>(
    query: &Object<'py>,
    key_cache: &Object<'py>,
    value_cache: &Object<'py>,
    page_table: &Object<'py>,
    query_offsets: Option<&Object<'py>>,
    layout: Option<&Object<'py>>,
    is_causal: Option<&Object<'py>>,
    scale: Option<&Object<'py>>,
    key_scale: Option<&Object<'py>>,
    value_scale: Option<&Object<'py>>,
    window: Option<&Object<'py>>,
    soft_cap: Option<&Object<'py>>,
    sinks: Option<&Object<'py>>,
    return_lse: Option<&Object<'py>>,
    lse_base2: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(query.py(), settings, Gradients::Refuse, |call| {
        let attention = PagedAttention::new(
            call.tensor("query", query)?,
            call.tensor("key_cache", key_cache)?,
            call.tensor("value_cache", value_cache)?,
            call.page_table("page_table", page_table)?,
        );
        let heads_first = layout.map(|name| choice("layout", name, LAYOUTS)).transpose()?;
        let key_scale = number("key_scale", key_scale)?.unwrap_or(1.0);
        let attention = attention
            .given(call.optional("query_offsets", query_offsets)?, PagedAttention::query_offsets)
            .given(heads_first, PagedAttention::heads_first)
            .given(flag("is_causal", is_causal)?, PagedAttention::causal)
            .given(number("scale", scale)?, PagedAttention::scale)
            .cache_scales(key_scale, number("value_scale", value_scale)?.unwrap_or(1.0));
        Shared { window, soft_cap, sinks, return_lse, lse_base2, out }.run(call, attention)
    })
}

/// Multi-head latent attention (MLA) with absorbed projections, over a paged cache.
///
/// Queries are shaped as for `paged_attention`, with heads of 512 latent and 64 RoPE values, and
/// results have 512. `cache` is [pages, page size, 576] in the query's type or E4M3, or has
/// DeepSeek's 656 bytes a token. With `query_rope` or `cache_rope`, `query` or `cache` holds only the
/// latent values. `scale` is that of the model's head size before absorbing.
#[pyfunction]
#[pyo3(signature = (
    query, cache, page_table, *, scale, query_rope=None, cache_rope=None, query_offsets=None,
    is_causal=None, cache_scale=None, window=None, soft_cap=None, sinks=None, return_lse=None,
    lse_base2=None, out=None, settings=None
))]
#[pyo3(
    text_signature = "(query, cache, page_table, *, scale, query_rope=None, cache_rope=None, query_offsets=None, is_causal=True, cache_scale=1.0, window=None, soft_cap=None, sinks=None, return_lse=False, lse_base2=False, out=None, settings=None)"
)]
pub fn mla_attention<'py>(
    query: &Object<'py>,
    cache: &Object<'py>,
    page_table: &Object<'py>,
    scale: &Object<'py>,
    query_rope: Option<&Object<'py>>,
    cache_rope: Option<&Object<'py>>,
    query_offsets: Option<&Object<'py>>,
    is_causal: Option<&Object<'py>>,
    cache_scale: Option<&Object<'py>>,
    window: Option<&Object<'py>>,
    soft_cap: Option<&Object<'py>>,
    sinks: Option<&Object<'py>>,
    return_lse: Option<&Object<'py>>,
    lse_base2: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(query.py(), settings, Gradients::Refuse, |call| {
        let (query, cache) = (call.tensor("query", query)?, call.tensor("cache", cache)?);
        let table = call.page_table("page_table", page_table)?;
        let attention = LatentAttention::paged(query, cache, table, required_scale(scale)?);
        let attention = with_storage(call, attention, [query_rope, cache_rope, cache_scale])?
            .given(call.optional("query_offsets", query_offsets)?, LatentAttention::query_offsets)
            .given(flag("is_causal", is_causal)?, LatentAttention::causal);
        Shared { window, soft_cap, sinks, return_lse, lse_base2, out }.run(call, attention)
    })
}

/// DeepSeek's sparse attention: `mla_attention` over the keys that each query has chosen.
///
/// `query` is [tokens, heads, 576]. Each row of `indices` [tokens, k] lists slots of the cache, as
/// `indexer_topk` does with `physical=True`, and any outside it, such as -1, stands for no key.
/// `counts` [tokens] says how many of each row count. The cache may also be [slots, 576].
#[pyfunction]
#[pyo3(signature = (
    query, cache, indices, *, scale, query_rope=None, cache_rope=None, counts=None,
    cache_scale=None, soft_cap=None, sinks=None, return_lse=None, lse_base2=None, out=None,
    settings=None
))]
#[pyo3(
    text_signature = "(query, cache, indices, *, scale, query_rope=None, cache_rope=None, counts=None, cache_scale=1.0, soft_cap=None, sinks=None, return_lse=False, lse_base2=False, out=None, settings=None)"
)]
pub fn sparse_attention<'py>(
    query: &Object<'py>,
    cache: &Object<'py>,
    indices: &Object<'py>,
    scale: &Object<'py>,
    query_rope: Option<&Object<'py>>,
    cache_rope: Option<&Object<'py>>,
    counts: Option<&Object<'py>>,
    cache_scale: Option<&Object<'py>>,
    soft_cap: Option<&Object<'py>>,
    sinks: Option<&Object<'py>>,
    return_lse: Option<&Object<'py>>,
    lse_base2: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(query.py(), settings, Gradients::Refuse, |call| {
        let (query, cache) = (call.tensor("query", query)?, call.tensor("cache", cache)?);
        let indices = call.tensor("indices", indices)?;
        let attention = LatentAttention::sparse(query, cache, indices, required_scale(scale)?);
        let attention = with_storage(call, attention, [query_rope, cache_rope, cache_scale])?
            .given(call.optional("counts", counts)?, LatentAttention::counts);
        Shared { window: None, soft_cap, sinks, return_lse, lse_base2, out }.run(call, attention)
    })
}

fn required_scale(scale: &Object<'_>) -> Result<f32> {
    Ok(number("scale", Some(scale))?.expect("it was given"))
}

/// The keywords that say how latent queries and keys are stored.
fn with_storage<'a, 'py>(
    call: &'a Call<'py>,
    attention: LatentAttention<'a>,
    [query_rope, cache_rope, cache_scale]: [Option<&'a Object<'py>>; 3],
) -> Result<LatentAttention<'a>> {
    Ok(attention
        .given(call.optional("query_rope", query_rope)?, LatentAttention::query_rope)
        .given(call.optional("cache_rope", cache_rope)?, LatentAttention::cache_rope)
        .given(number("cache_scale", cache_scale)?, LatentAttention::cache_scale))
}
