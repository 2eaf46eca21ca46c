//! `ferrogemm.route`.

use ferrogemm::Route;
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object};
use crate::error::Result;
use crate::options::{Given, choice, count, flag, float};

/// The body of `ferrogemm.route`, which names the two results.
#[pyfunction]
pub fn route<'py>(
    logits: &Object<'py>,
    top_k: &Object<'py>,
    scores: &Object<'py>,
    bias: Option<&Object<'py>>,
    groups: Option<&Object<'py>>,
    kept_groups: Option<&Object<'py>>,
    group_top_k: Option<&Object<'py>>,
    chosen: Option<&Object<'py>>,
    renormalize: Option<&Object<'py>>,
    scale: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(logits.py(), settings, Gradients::Refuse, |call| {
        let logits = call.tensor("logits", logits)?;
        let kinds: [(_, fn(_) -> _); 4] = [
            ("softmax", Route::softmax),
            ("sigmoid", Route::sigmoid),
            ("sigmoid_after_top_k", Route::sigmoid_after_top_k),
            ("sqrtsoftplus", Route::sqrt_softplus),
        ];
        let groups = count("groups", groups)?.unwrap_or(1);
        let route = choice("scores", scores, &kinds)?(logits)
            .given(call.optional("bias", bias)?, Route::bias)
            .groups(groups, count("kept_groups", kept_groups)?.unwrap_or(groups))
            .given(count("group_top_k", group_top_k)?, Route::group_top_k)
            .given(call.optional("chosen", chosen)?, Route::chosen)
            .given(flag("renormalize", renormalize)?, Route::renormalize)
            .given(float("scale", scale)?, Route::scale)
            .given(count("top_k", Some(top_k))?, Route::top_k);
        call.run(&route, ["ids", "weights"], None, None)
    })
}
