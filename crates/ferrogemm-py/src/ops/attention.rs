//! `ferrogemm.attention`.

use ferrogemm::{Attention, Causal, DType, Tensor};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::call::{Call, Gradients, Object, scalar};
use crate::error::{Failure, Result};

/// The forward pass of torch's `scaled_dot_product_attention`, without masks or dropout.
///
/// Tensors are [batch, heads, length, head size] in FP16 or BF16, with a head size of 64 or 128.
/// With `query_offsets` and `key_offsets` they are ragged, [tokens, heads, head size]. A causal
/// mask's `alignment` is "top_left" or "bottom_right". With `return_lse` the result, and `out` if it
/// is given, is a pair whose second item is each query's FP32 log-sum-exp.
#[pyfunction]
#[pyo3(signature = (
    query, key, value, attn_mask=None, dropout_p=None, is_causal=None, *, scale=None,
    enable_gqa=None, alignment=None, query_offsets=None, key_offsets=None, return_lse=None,
    lse_base2=None, out=None, settings=None
))]
#[pyo3(
    text_signature = "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False, alignment='top_left', query_offsets=None, key_offsets=None, return_lse=False, lse_base2=False, out=None, settings=None)"
)]
#[allow(clippy::too_many_arguments)]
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
    return_lse: Option<&Object<'py>>,
    lse_base2: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    let py = query.py();
    Call::with(py, settings, Gradients::Refuse, |call| {
        let (query, key) = (call.tensor("query", query)?, call.tensor("key", key)?);
        let mut attention = Attention::new(query, key, call.tensor("value", value)?)
            .lse_base2(flag("lse_base2", lse_base2)?);
        if attn_mask.is_some() {
            return Err(Failure::unsupported("attn_mask", "a mask other than that of is_causal"));
        }
        if scalar::<f64>("dropout_p", dropout_p, "a number")?.is_some_and(|share| share != 0.0) {
            return Err(Failure::unsupported("dropout_p", "dropout"));
        }
        let alignment = read_alignment(alignment)?;
        if flag("is_causal", is_causal)? {
            attention = attention.causal(alignment);
        }
        if let Some(scale) = scalar("scale", scale, "a number")? {
            attention = attention.scale(scale);
        }
        match (
            call.optional("query_offsets", query_offsets)?,
            call.optional("key_offsets", key_offsets)?,
        ) {
            (Some(of_queries), Some(of_keys)) => attention = attention.ragged(of_queries, of_keys),
            (Some(_), None) => {
                return Err(Failure::invalid(
                    "key_offsets",
                    "a tensor, as query_offsets is",
                    "None",
                ));
            }
            (None, Some(_)) => {
                return Err(Failure::invalid(
                    "query_offsets",
                    "a tensor, as key_offsets is",
                    "None",
                ));
            }
            (None, None) => {}
        }
        if !flag("enable_gqa", enable_gqa)? {
            check_equal_heads(&query, &key, query_offsets.is_some())?;
        }

        if !flag("return_lse", return_lse)? {
            let shape = || query.shape().to_vec();
            return call.run_into(out, None, query.dtype(), shape, |stream, out| {
                attention.run(stream, out)
            });
        }
        let row_axes = query.shape().len().saturating_sub(1);
        let [out, lse] = match out {
            Some(out) => call.pair("out", out).ok().flatten().cloned().ok_or_else(|| {
                Failure::wrong_class("out", "a pair (out, lse), since return_lse is set", out)
            })?,
            None => [
                call.empty(query.shape(), query.dtype())?,
                call.empty(&query.shape()[..row_axes], DType::F32)?,
            ],
        };
        let views = (call.output("out", &out)?, call.writable("lse", &lse)?);
        call.run(|stream| attention.run_with_lse(stream, views.0, views.1))?;
        Ok(PyTuple::new(py, [&out, &lse])?.into_any())
    })
}

/// Runs one of the kernel's tilings, for the benchmark.
#[pyfunction]
#[pyo3(signature = (tensors, is_causal, tiling, settings, /))]
pub fn attention_forced<'py>(
    tensors: [Object<'py>; 3],
    is_causal: bool,
    tiling: usize,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    let [query, key, value] = &tensors;
    Call::with(query.py(), settings, Gradients::Refuse, |call| {
        let (query, key) = (call.tensor("query", query)?, call.tensor("key", key)?);
        let attention = Attention::new(query, key, call.tensor("value", value)?).tiling(tiling);
        let attention = if is_causal { attention.causal(Causal::TopLeft) } else { attention };
        let shape = || query.shape().to_vec();
        call.run_into(None, None, query.dtype(), shape, |stream, out| attention.run(stream, out))
    })
}

fn flag(name: &'static str, object: Option<&Object<'_>>) -> Result<bool> {
    Ok(scalar(name, object, "a bool")?.unwrap_or(false))
}

fn read_alignment(object: Option<&Object<'_>>) -> Result<Causal> {
    const EXPECTED: &str = r#""top_left" or "bottom_right""#;
    match scalar::<PyBackedStr>("alignment", object, EXPECTED)?.as_deref() {
        None | Some("top_left") => Ok(Causal::TopLeft),
        Some("bottom_right") => Ok(Causal::BottomRight),
        Some(other) => Err(Failure::invalid("alignment", EXPECTED, format!("{other:?}"))),
    }
}

/// As in torch, heads are grouped only on request, though a single one is broadcast.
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
