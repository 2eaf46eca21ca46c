//! `ferrogemm.rope`, `append_kv` and `rope_append_kv`.

use ferrogemm::{Format, KvCache, Rope};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object};
use crate::error::{Failure, Result};
use crate::options::{Given, choice, flag, float};

#[derive(Clone, Copy)]
enum Layout {
    Paged { heads_first: bool },
    Latent,
    Indexer(Format),
}

const LAYOUTS: &[(&str, Layout)] = &[
    ("NHD", Layout::Paged { heads_first: false }),
    ("HND", Layout::Paged { heads_first: true }),
    ("MLA", Layout::Latent),
    ("indexer", Layout::Indexer(Format::FP8_ROW)),
    ("indexer_mxfp8", Layout::Indexer(Format::MXFP8)),
    ("indexer_mxfp4", Layout::Indexer(Format::MXFP4)),
];

type Optional<'a, 'py> = Option<&'a Object<'py>>;

struct CacheArguments<'a, 'py> {
    cache: &'a Object<'py>,
    layout: Optional<'a, 'py>,
    cache_scale: Optional<'a, 'py>,
    power_of_two: Optional<'a, 'py>,
}

impl<'a, 'py> CacheArguments<'a, 'py> {
    /// Hands the cache to `write`, and then marks its tensors as written.
    fn writing<T>(
        &self,
        call: &'a Call<'py>,
        write: impl FnOnce(KvCache<'a>) -> Result<T>,
    ) -> Result<T> {
        let layout =
            self.layout.map_or(Ok(LAYOUTS[0].1), |name| choice("layout", name, LAYOUTS))?;
        let pair = call.pair("cache", self.cache)?;
        let cache = match (layout, pair) {
            (Layout::Paged { heads_first }, Some([keys, values])) => {
                let new = if heads_first { KvCache::heads_first } else { KvCache::paged };
                new(call.writable("key_cache", keys)?, call.writable("value_cache", values)?)
            }
            (Layout::Paged { .. }, None) => {
                return Err(Failure::wrong_class(
                    "cache",
                    "a pair (key_cache, value_cache)",
                    self.cache,
                ));
            }
            (Layout::Latent, Some([latent, rope])) => KvCache::latent(
                call.writable("cache", latent)?,
                Some(call.writable("cache_rope", rope)?),
            ),
            (Layout::Latent, None) => KvCache::latent(call.writable("cache", self.cache)?, None),
            (Layout::Indexer(format), _) => {
                KvCache::indexer(call.writable("cache", self.cache)?, format)
            }
        };
        let scales = self.cache_scale.map_or(Ok(None), |scale| call.pair("cache_scale", scale))?;
        let [key_scale, value_scale] = scales.map_or([self.cache_scale; 2], |pair| pair.map(Some));
        let scale = |scale| float("cache_scale", scale).map(|scale| scale.unwrap_or(1.0));
        let result = write(
            cache
                .scales(scale(key_scale)?, scale(value_scale)?)
                .given(flag("power_of_two", self.power_of_two)?, KvCache::power_of_two),
        )?;
        call.mark_written(pair.as_ref().map_or(&[self.cache][..], |pair| pair).iter().copied())?;
        Ok(result)
    }
}

struct RopeArguments<'a, 'py> {
    /// The query, the key, the table and the positions.
    tensors: [&'a Object<'py>; 4],
    interleaved: Optional<'a, 'py>,
    rotate_last: Optional<'a, 'py>,
    weights: [Optional<'a, 'py>; 3],
    eps: Optional<'a, 'py>,
    offset: Optional<'a, 'py>,
}

impl<'a, 'py> RopeArguments<'a, 'py> {
    fn read(&self, call: &'a Call<'py>) -> Result<Rope<'a>> {
        let ([query, key, table, positions], [of_query, of_key, of_value]) =
            (self.tensors, self.weights);
        let rope = Rope::new(
            call.tensor("query", query)?,
            call.tensor("key", key)?,
            call.tensor("table", table)?,
            call.tensor("positions", positions)?,
        )
        .given(flag("interleaved", self.interleaved)?, Rope::interleaved)
        .given(flag("rotate_last", self.rotate_last)?, Rope::rotate_last)
        .given(float("offset", self.offset)?, Rope::norm_offset);
        let Some(eps) = float("eps", self.eps)? else {
            return match self.weights.iter().any(Option::is_some) {
                true => Err(Failure::invalid("eps", "a number, for the norms", "None")),
                false => Ok(rope),
            };
        };
        Ok(rope
            .given(call.optional("query_weight", of_query)?, |rope, weight| {
                rope.query_norm(weight, eps)
            })
            .given(call.optional("key_weight", of_key)?, |rope, weight| rope.key_norm(weight, eps))
            .given(call.optional("value_weight", of_value)?, |rope, weight| {
                rope.value_norm(weight, eps)
            }))
    }
}

/// Returns `query` and `key`, each [tokens, heads, size], turned by their `positions`.
///
/// A row of `table` has a position's cosines and then its sines. With a weight and `eps`, each head
/// first takes its RMSNorm. `out` is a pair, and may be `(query, key)`.
#[pyfunction]
#[pyo3(signature = (
    query, key, table, positions, *, interleaved=None, rotate_last=None, query_weight=None,
    key_weight=None, eps=None, offset=None, out=None, settings=None
))]
#[pyo3(
    text_signature = "(query, key, table, positions, *, interleaved=False, rotate_last=False, query_weight=None, key_weight=None, eps=None, offset=0.0, out=None, settings=None)"
)]
pub fn rope<'py>(
    query: &Object<'py>,
    key: &Object<'py>,
    table: &Object<'py>,
    positions: &Object<'py>,
    interleaved: Option<&Object<'py>>,
    rotate_last: Option<&Object<'py>>,
    query_weight: Option<&Object<'py>>,
    key_weight: Option<&Object<'py>>,
    eps: Option<&Object<'py>>,
    offset: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(query.py(), settings, Gradients::Refuse, |call| {
        let (tensors, weights) = ([query, key, table, positions], [query_weight, key_weight, None]);
        let rope = RopeArguments { tensors, interleaved, rotate_last, weights, eps, offset };
        call.run(&rope.read(call)?, ["query_out", "key_out"], out, None)
    })
}

/// Stores each token's `key` and `value` at its slot of `cache`. A slot outside it is padding.
///
/// For the layouts "NHD" and "HND", `cache` is a pair (key_cache, value_cache). For "MLA", `key` has
/// the 64 RoPE values and `value` the 512 latent ones. An indexer's cache takes a `value` of None.
/// What is stored is divided by `cache_scale`, which is one number or a pair for keys and values.
#[pyfunction]
#[pyo3(signature = (
    key, value, cache, slots, *, layout=None, cache_scale=None, power_of_two=None, settings=None
))]
#[pyo3(
    text_signature = "(key, value, cache, slots, *, layout='NHD', cache_scale=1.0, power_of_two=False, settings=None)"
)]
pub fn append_kv<'py>(
    key: &Object<'py>,
    value: Option<&Object<'py>>,
    cache: &Object<'py>,
    slots: &Object<'py>,
    layout: Option<&Object<'py>>,
    cache_scale: Option<&Object<'py>>,
    power_of_two: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<()> {
    Call::with(key.py(), settings, Gradients::Refuse, |call| {
        let (key, value) = (call.tensor("key", key)?, call.optional("value", value)?);
        let slots = call.tensor("slots", slots)?;
        CacheArguments { cache, layout, cache_scale, power_of_two }
            .writing(call, |cache| call.on_stream(|stream| cache.append(stream, slots, key, value)))
    })
}

/// `rope` and then `append_kv`, in one launch. Returns the query, and `out` may be `query`.
#[pyfunction]
#[pyo3(signature = (
    query, key, value, table, positions, cache, slots, *, interleaved=None, rotate_last=None,
    query_weight=None, key_weight=None, value_weight=None, eps=None, offset=None, layout=None,
    cache_scale=None, power_of_two=None, out=None, settings=None
))]
#[pyo3(
    text_signature = "(query, key, value, table, positions, cache, slots, *, interleaved=False, rotate_last=False, query_weight=None, key_weight=None, value_weight=None, eps=None, offset=0.0, layout='NHD', cache_scale=1.0, power_of_two=False, out=None, settings=None)"
)]
pub fn rope_append_kv<'py>(
    query: &Object<'py>,
    key: &Object<'py>,
    value: Option<&Object<'py>>,
    table: &Object<'py>,
    positions: &Object<'py>,
    cache: &Object<'py>,
    slots: &Object<'py>,
    interleaved: Option<&Object<'py>>,
    rotate_last: Option<&Object<'py>>,
    query_weight: Option<&Object<'py>>,
    key_weight: Option<&Object<'py>>,
    value_weight: Option<&Object<'py>>,
    eps: Option<&Object<'py>>,
    offset: Option<&Object<'py>>,
    layout: Option<&Object<'py>>,
    cache_scale: Option<&Object<'py>>,
    power_of_two: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(query.py(), settings, Gradients::Refuse, |call| {
        let (tensors, weights) =
            ([query, key, table, positions], [query_weight, key_weight, value_weight]);
        let rope =
            RopeArguments { tensors, interleaved, rotate_last, weights, eps, offset }.read(call)?;
        let (slots, value) = (call.tensor("slots", slots)?, call.optional("value", value)?);
        CacheArguments { cache, layout, cache_scale, power_of_two }.writing(call, |cache| {
            call.run(&rope.appending(cache, slots, value), ["out"], out, None)
        })
    })
}
