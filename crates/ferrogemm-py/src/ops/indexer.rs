//! The indexer's calls, under their own names and DeepGEMM's.

use ferrogemm::internals::{Operation, Output};
use ferrogemm::{IndexerKeys, IndexerLogits, IndexerTopK, Operand, PageTable, Tensor};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::{Call, Gradients, Names, Object};
use crate::deep_gemm::LOGITS_ROW_STEP;
use crate::error::{Failure, Result};
use crate::options::{Given, count, flag, scalar};

/// Whether the keys are paged, and the four fields of `PagedKeys` or `RangedKeys`.
type KeyObjects<'py> = (bool, [Object<'py>; 4]);

/// What an interface calls those fields.
struct KeyNames {
    ranged: [&'static str; 4],
    paged: [&'static str; 4],
}

const OWN_NAMES: KeyNames = KeyNames {
    ranged: ["values", "scales", "starts", "ends"],
    paged: ["cache", "block_table", "lengths", "sequence_ids"],
};

const DEEP_GEMM_NAMES: KeyNames = KeyNames {
    ranged: ["kv", "kv's scales", "cu_seq_len_k_start", "cu_seq_len_k_end"],
    paged: ["kv_cache", "block_table", "context_lens", "indices"],
};

fn read_inputs<'a, 'py>(
    call: &'a Call<'py>,
    names: &KeyNames,
    [q, weights]: [&'a Object<'py>; 2],
    (is_paged, objects): &'a KeyObjects<'py>,
) -> Result<(Operand<'a>, Tensor<'a>, IndexerKeys<'a>)> {
    let q = call.operand(Names { values: "q", scales: "q's scales" }, q)?;
    let weights = call.tensor("weights", weights)?;
    let names = if *is_paged { names.paged } else { names.ranged };
    let field = |index: usize| call.tensor(names[index], &objects[index]);
    let keys = if *is_paged {
        let cache = field(0)?;
        let table = if !objects[1].is_instance_of::<PyTuple>() {
            PageTable::dense(field(1)?, field(2)?)
        } else if objects[2].is_none() {
            call.page_table(names[1], &objects[1])?
        } else {
            return Err(Failure::wrong_class(names[2], "None with a PageTable", &objects[2]));
        };
        IndexerKeys::from_page_table(cache, table).given(
            (!objects[3].is_none()).then(|| field(3)).transpose()?,
            IndexerKeys::sequence_ids,
        )
    } else {
        IndexerKeys::ranged(field(0)?, field(1)?, field(2)?, field(3)?)
    };
    Ok((q, weights, keys))
}

/// The columns of a result, which must be bounded before one is allocated.
fn columns(name: &'static str, object: Option<&Object<'_>>) -> Result<Option<usize>> {
    match scalar::<i64>(name, object, "an int")? {
        Some(count) if !(0..=i64::from(i32::MAX)).contains(&count) => {
            Err(Failure::invalid(name, "a count from 0 to 2^31 - 1", count))
        }
        count => Ok(count.map(|count| count as usize)),
    }
}

/// The body of `ferrogemm.indexer_logits`.
#[pyfunction]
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
        let (q, weights, keys) = read_inputs(call, &OWN_NAMES, [q, weights], &keys)?;
        let logits = IndexerLogits::new(q, weights, keys)
            .given(columns("max_keys", max_keys)?, IndexerLogits::max_keys)
            .given(flag("fill", Some(fill))?, IndexerLogits::fill);
        call.run(&logits, ["out"], out, out_dtype)
    })
}

/// The body of `ferrogemm.indexer_topk`.
#[pyfunction]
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
        let (q, weights, keys) = read_inputs(call, &OWN_NAMES, [q, weights], &keys)?;
        let top_k = IndexerTopK::new(q, weights, keys)
            .given(columns("k", Some(k))?, IndexerTopK::k)
            .given(flag("physical", Some(physical))?, IndexerTopK::physical)
            .given(count("scratch_bytes", scratch_bytes)?, IndexerTopK::scratch_bytes);
        call.run(&top_k, ["out"], out, None)
    })
}

/// Logits with padded rows. `cols` is `max_context_len` or `max_seqlen_k`, where zero means all keys.
#[pyfunction]
pub fn deep_gemm_logits<'py>(
    q: &Object<'py>,
    weights: &Object<'py>,
    keys: KeyObjects<'py>,
    cols: &Object<'py>,
    clean_logits: bool,
    logits_dtype: &Object<'py>,
    settings: &Object<'py>,
) -> Result<Object<'py>> {
    let (py, is_paged) = (q.py(), keys.0);
    Call::with(py, Some(settings), Gradients::Ignore, |call| {
        let (q, weights, keys) = read_inputs(call, &DEEP_GEMM_NAMES, [q, weights], &keys)?;
        let cols = columns(if is_paged { "max_context_len" } else { "max_seqlen_k" }, Some(cols))?;
        let logits = IndexerLogits::new(q, weights, keys)
            .given(cols.filter(|&cols| is_paged || cols > 0), IndexerLogits::max_keys)
            .fill(clean_logits);
        let [Output { mut shape, .. }] = logits.outputs()?;
        let cols = shape[1];
        shape[1] = cols.next_multiple_of(LOGITS_ROW_STEP);
        let dtype = call.float_dtype("logits_dtype", logits_dtype)?;
        let padded = call.empty(&Output { dtype, shape })?;
        let out = padded.call_method1(pyo3::intern!(py, "narrow"), (1, 0, cols))?;
        call.write(&logits, [("out", &out)])?;
        Ok(out)
    })
}
