//! The indexer's calls, under their own names and DeepGEMM's.

use ferrogemm::{DType, Error, IndexerKeys, IndexerLogits, IndexerTopK, Operand, Tensor};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Names, Object, scalar};
use crate::error::{Failure, Result};

/// Whether the keys are paged, and the four fields of `PagedKeys` or `RangedKeys`.
type KeyObjects<'py> = (bool, [Object<'py>; 4]);

/// The library's names of arguments, and DeepGEMM's.
const DEEP_GEMM_NAMES: &[(&str, &str)] = &[
    ("values", "kv"),
    ("scales", "kv's scales"),
    ("starts", "cu_seq_len_k_start"),
    ("ends", "cu_seq_len_k_end"),
    ("cache", "kv_cache"),
    ("lengths", "context_lens"),
    ("sequence_ids", "indices"),
];

/// Engines' own kernels read DeepGEMM's logits in vectors, past the end of a row.
pub const DEEP_GEMM_ROW_STEP: usize = 512;

struct Inputs<'a> {
    q: Operand<'a>,
    weights: Tensor<'a>,
    keys: IndexerKeys<'a>,
    /// The most keys that a row can see. Like `rows`, it means nothing for shapes that are refused.
    capacity: usize,
    rows: usize,
}

impl<'a> Inputs<'a> {
    fn read<'py>(
        call: &'a Call<'py>,
        name: fn(&'static str) -> &'static str,
        [q, weights]: [&'a Object<'py>; 2],
        (is_paged, objects): &'a KeyObjects<'py>,
    ) -> Result<Self> {
        let q = call.factor(Names { values: "q", scales: "q's scales" }, q)?.into();
        let weights = call.tensor("weights", weights)?;
        let field = |index: usize, own_name| call.tensor(name(own_name), &objects[index]);
        let size = |tensor: &Tensor<'_>, axis: usize| tensor.shape().get(axis).map_or(0, |&n| n);
        let (keys, capacity) = if *is_paged {
            let (cache, table) = (field(0, "cache")?, field(1, "block_table")?);
            let mut keys = IndexerKeys::paged(cache, table, field(2, "lengths")?);
            if !objects[3].is_none() {
                keys = keys.sequence_ids(field(3, "sequence_ids")?);
            }
            (keys, size(&cache, 1).saturating_mul(size(&table, 1)))
        } else {
            let (values, scales) = (field(0, "values")?, field(1, "scales")?);
            let keys = IndexerKeys::ranged(values, scales, field(2, "starts")?, field(3, "ends")?);
            (keys, size(&values, 0))
        };
        Ok(Self { q, weights, keys, capacity, rows: size(&weights, 0) })
    }
}

fn count(name: &'static str, object: Option<&Object<'_>>) -> Result<Option<usize>> {
    match scalar::<i64>(name, object, "an int")? {
        Some(count) if !(0..=i64::from(i32::MAX)).contains(&count) => {
            Err(Failure::invalid(name, "a count from 0 to 2^31 - 1", count))
        }
        count => Ok(count.map(|count| count as usize)),
    }
}

fn flag(name: &'static str, object: &Object<'_>) -> Result<bool> {
    Ok(scalar(name, Some(object), "a bool")? == Some(true))
}

/// Refuses an `out` whose columns are not those that another argument asks for.
fn check_cols(name: &'static str, asked: Option<usize>, out: &Tensor<'_>) -> ferrogemm::Result<()> {
    match (asked, out.shape()) {
        (Some(asked), &[_, cols]) if asked != cols => {
            Err(Error::invalid(name, format!("{cols}, the columns of out"), asked))
        }
        _ => Ok(()),
    }
}

/// The body of `ferrogemm.indexer_logits`.
#[pyfunction]
#[pyo3(signature = (q, weights, keys, max_keys, fill, out, out_dtype, settings, /))]
#[allow(clippy::too_many_arguments)]
pub fn indexer_logits<'py>(
    q: &Object<'py>,
    weights: &Object<'py>,
    keys: KeyObjects<'py>,
    max_keys: Option<&Object<'py>>,
    fill: &Object<'py>,
    out: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(q.py(), settings, Gradients::Refuse, |call| {
        let inputs = Inputs::read(call, |name| name, [q, weights], &keys)?;
        let max_keys = count("max_keys", max_keys)?;
        let logits = IndexerLogits::new(inputs.q, inputs.weights, inputs.keys)
            .relative(max_keys.is_some())
            .fill(flag("fill", fill)?);
        let shape = || vec![inputs.rows, max_keys.unwrap_or(inputs.capacity)];
        call.run_into(out, out_dtype, DType::F32, shape, |stream, out| {
            check_cols("max_keys", max_keys, &out.as_tensor())?;
            logits.run(stream, out)
        })
    })
}

/// The body of `ferrogemm.indexer_topk`.
#[pyfunction]
#[pyo3(signature = (q, weights, keys, k, physical, scratch_bytes, out, settings, /))]
#[allow(clippy::too_many_arguments)]
pub fn indexer_topk<'py>(
    q: &Object<'py>,
    weights: &Object<'py>,
    keys: KeyObjects<'py>,
    k: &Object<'py>,
    physical: &Object<'py>,
    scratch_bytes: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(q.py(), settings, Gradients::Ignore, |call| {
        let inputs = Inputs::read(call, |name| name, [q, weights], &keys)?;
        let k = count("k", Some(k))?;
        let mut top_k = IndexerTopK::new(inputs.q, inputs.weights, inputs.keys)
            .physical(flag("physical", physical)?);
        if let Some(bytes) = scalar::<i64>("scratch_bytes", scratch_bytes, "an int")? {
            let negative = |_| Failure::invalid("scratch_bytes", "a count of bytes", bytes);
            top_k = top_k.scratch_bytes(bytes.try_into().map_err(negative)?);
        }
        let out = match out {
            Some(out) => out.clone(),
            None => call.empty(&[inputs.rows, k.unwrap_or(0)], DType::I32)?,
        };
        let view = call.output("out", &out)?;
        check_cols("k", k, &view.as_tensor())?;
        call.run(|stream| top_k.run(stream, view))?;
        Ok(out)
    })
}

/// Logits with padded rows. `cols` is `max_context_len` or `max_seqlen_k`, where zero means all keys.
#[pyfunction]
#[pyo3(signature = (q, weights, keys, cols, clean_logits, logits_dtype, settings, /))]
pub fn deep_gemm_logits<'py>(
    q: &Object<'py>,
    weights: &Object<'py>,
    keys: KeyObjects<'py>,
    cols: &Object<'py>,
    clean_logits: bool,
    logits_dtype: &Object<'py>,
    settings: &Object<'py>,
) -> Result<Object<'py>> {
    fn rename(name: &'static str) -> &'static str {
        DEEP_GEMM_NAMES.iter().find(|names| names.0 == name).map_or(name, |names| names.1)
    }

    Call::with(q.py(), Some(settings), Gradients::Ignore, |call| {
        let inputs = Inputs::read(call, rename, [q, weights], &keys)?;
        let is_paged = keys.0;
        let cols = count(if is_paged { "max_context_len" } else { "max_seqlen_k" }, Some(cols))?;
        let cols = cols.filter(|&cols| is_paged || cols > 0);
        let logits = IndexerLogits::new(inputs.q, inputs.weights, inputs.keys)
            .relative(cols.is_some())
            .fill(clean_logits);
        let cols = cols.unwrap_or(inputs.capacity);
        let dtype = call.float_dtype("logits_dtype", logits_dtype)?;
        let padded =
            call.empty(&[inputs.rows, cols.next_multiple_of(DEEP_GEMM_ROW_STEP)], dtype)?;
        let out = padded.call_method1(pyo3::intern!(q.py(), "narrow"), (1, 0, cols))?;
        let view = call.output("out", &out)?;
        call.run(|stream| {
            logits.run(stream, view).map_err(|mut error| {
                if let Error::InvalidArgument { argument, .. } = &mut error {
                    *argument = rename(argument);
                }
                error
            })
        })?;
        Ok(out)
    })
}
