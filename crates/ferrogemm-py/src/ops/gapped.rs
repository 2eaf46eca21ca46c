//! `ferrogemm.deep_gemm.fp8_gemm_nt_skip_head_mid`.

use ferrogemm::GappedGemm;
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Names, Object};
use crate::deep_gemm::{Recipe, check_depths};
use crate::error::{Failure, Result};

/// `a @ b.T`, into the columns of `d` that lie outside the middle of each head.
#[pyfunction]
pub fn deep_gemm_skip_head_mid<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    head_splits: &Object<'py>,
    recipe: Option<&Object<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let (mut a, mut b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
        Recipe::apply(&(recipe.cloned(), None, None), [&mut a, &mut b], (true, true))?;
        check_depths(&a, &b, (true, true))?;
        let head_splits = head_splits.extract().map_err(|_| {
            let expected = "three widths (left, mid, right)";
            Failure::invalid("head_splits", expected, format!("{head_splits:?}"))
        })?;
        let gemm = GappedGemm::new(a, b.t(), head_splits);
        call.write(&gemm, [("d", d)])
    })
}
