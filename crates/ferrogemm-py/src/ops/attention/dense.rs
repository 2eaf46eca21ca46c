//! `ferrogemm.attention`.

use ferrogemm::{Attention, Causal, Tensor};
use pyo3::prelude::*;

use super::{Shared, number};
use crate::call::{Call, Gradients, Object};
use crate::error::{Failure, Result};
use crate::options::{Given, choice, flag, scalar};

const ALIGNMENTS: &[(&str, Causal)] =
    &[("top_left", Causal::TopLeft), ("bottom_right", Causal::BottomRight)];

/// The forward pass of torch's `scaled_dot_product_attention`, without masks or dropout.
///
/// Tensors are [batch, heads, length, head size] in FP16 or BF16, with a head size of 64, 96, 128
/// or 256, or 192 with values of 128. With `query_offsets` and `key_offsets` they are ragged
/// (varlen), [tokens, heads, head size]. A causal mask's `alignment` is "top_left" or "bottom_right",
/// and under it a query sees only its last `window` keys. `soft_cap` turns each score s into
/// `cap * tanh(s / cap)`, and `sinks` [heads] are one more score each, whose value is zero. With
/// `return_lse` the result, and `out` if it is given, is a pair whose second item is each query's
/// FP32 log-sum-exp.
#[pyfunction]
#[pyo3(signature = (
    query, key, value, attn_mask=None, dropout_p=None, is_causal=None, *, scale=None,
    enable_gqa=None, alignment=None, query_offsets=None, key_offsets=None, window=None,
    soft_cap=None, sinks=None, return_lse=None, lse_base2=None, out=None, settings=None
))]
#[pyo3(
    text_signature = "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False, alignment='top_left', query_offsets=None, key_offsets=None, window=None, soft_cap=None, sinks=None, return_lse=False, lse_base2=False, out=None, settings=None)"
)]
pub fn attention<'py>(
    query: &Object<'py>,
    key: &Object<'py>,
    value: &Object<'py>,
    attn_mask: Option<&Object<'py>>,
    dropout_p: Option<&Object<'py>>,
    is_causal: Option<&Object<'py>>,
    scale: Option<&Object<'py>>,
    enable_gqa: Option<&Object<'py>>,
    alignment: Option<&Object<'py>>,
    query_offsets: Option<&Object<'py>>,
    key_offsets: Option<&Object<'py>>,
    window: Option<&Object<'py>>,
    soft_cap: Option<&Object<'py>>,
    sinks: Option<&Object<'py>>,
    return_lse: Option<&Object<'py>>,
    lse_base2: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(query.py(), settings, Gradients::Refuse, |call| {
        let (query, key) = (call.tensor("query", query)?, call.tensor("key", key)?);
        let attention = Attention::new(query, key, call.tensor("value", value)?);
        if attn_mask.is_some() {
            return Err(Failure::unsupported("attn_mask", "a mask other than that of is_causal"));
        }
        if scalar::<f64>("dropout_p", dropout_p, "a number")?.is_some_and(|share| share != 0.0) {
            return Err(Failure::unsupported("dropout_p", "dropout"));
        }
        let alignment =
            alignment.map_or(Ok(Causal::TopLeft), |name| choice("alignment", name, ALIGNMENTS))?;
        let causal = (flag("is_causal", is_causal)? == Some(true)).then_some(alignment);
        let offsets = read_offsets(call, query_offsets, key_offsets)?;
        let attention = attention
            .given(causal, Attention::causal)
            .given(number("scale", scale)?, Attention::scale)
            .given(offsets, |attention, [queries, keys]| attention.ragged(queries, keys));
        if flag("enable_gqa", enable_gqa)? != Some(true) {
            check_equal_heads(&query, &key, offsets.is_some())?;
        }
        Shared { window, soft_cap, sinks, return_lse, lse_base2, out }.run(call, attention)
    })
}

fn read_offsets<'a, 'py>(
    call: &'a Call<'py>,
    of_queries: Option<&'a Object<'py>>,
    of_keys: Option<&'a Object<'py>>,
) -> Result<Option<[Tensor<'a>; 2]>> {
    let missing = |name, other| Failure::invalid(name, format!("a tensor, as {other} is"), "None");
    match (call.optional("query_offsets", of_queries)?, call.optional("key_offsets", of_keys)?) {
        (Some(of_queries), Some(of_keys)) => Ok(Some([of_queries, of_keys])),
        (Some(_), None) => Err(missing("key_offsets", "query_offsets")),
        (None, Some(_)) => Err(missing("query_offsets", "key_offsets")),
        (None, None) => Ok(None),
    }
}

/// As in torch, GQA is only on request, though a single head is broadcast.
fn check_equal_heads(query: &Tensor<'_>, key: &Tensor<'_>, is_ragged: bool) -> Result<()> {
    let heads = |tensor: &Tensor<'_>| {
        tensor.shape().iter().nth_back(if is_ragged { 1 } else { 2 }).copied()
    };
    match (heads(query), heads(key)) {
        (Some(wanted), Some(found)) if found != wanted && found != 1 => {
            Err(Failure::invalid("key", format!("{wanted} heads, or enable_gqa=True"), found))
        }
        _ => Ok(()),
    }
}
