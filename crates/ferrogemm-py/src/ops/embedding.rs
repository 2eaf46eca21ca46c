//! `ferrogemm.embedding`.

use ferrogemm::Embedding;
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object};
use crate::error::Result;

/// Returns the row of `table` for each of the `tokens`, or zeros for one outside the table.
#[pyfunction]
#[pyo3(signature = (tokens, table, *, out=None, settings=None))]
pub fn embedding<'py>(
    tokens: &Object<'py>,
    table: &Object<'py>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(tokens.py(), settings, Gradients::Refuse, |call| {
        let embedding =
            Embedding::new(call.tensor("tokens", tokens)?, call.tensor("table", table)?);
        call.run(&embedding, ["out"], out, None)
    })
}
