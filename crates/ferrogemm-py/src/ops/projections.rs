//! The calls of `ferrogemm.deep_gemm` that serve one kind of layer each.

use ferrogemm::{GappedGemm, Operand, PrenormGemm};
use pyo3::prelude::*;

use super::deep_gemm::check_depths;
use super::recipe::Recipe;
use crate::call::{Call, Gradients, Names, Object, scalar};
use crate::error::{Failure, Result};

/// `a @ b.T`, into the columns of `d` that lie outside the middle of each head.
#[pyfunction]
#[pyo3(signature = (a, b, d, head_splits, recipe, settings, /))]
pub fn deep_gemm_skip_head_mid<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    head_splits: &Object<'py>,
    recipe: Option<&Object<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let (mut a, mut b) = (call.factor(Names::A, a)?, call.factor(Names::B, b)?);
        Recipe::apply(&(recipe.cloned(), None, None), [&mut a, &mut b], (true, true))?;
        check_depths(&a, &b, (true, true))?;
        let head_splits = head_splits.extract().map_err(|_| {
            let expected = "three widths (left, mid, right)";
            Failure::invalid("head_splits", expected, format!("{head_splits:?}"))
        })?;
        let gemm = GappedGemm::new(a, Operand::from(b).t(), head_splits);
        let d = call.output("d", d)?;
        call.run(|stream| gemm.run(stream, d))
    })
}

/// `d = a @ b.T` in TF32, and the sum of squares of each row of `a`.
#[pyfunction]
#[pyo3(signature = (a, b, d, sqr_sum, num_splits, settings, /))]
pub fn deep_gemm_prenorm<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    sqr_sum: &Object<'py>,
    num_splits: Option<&Object<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let (a, b) = (call.tensor("a", a)?, call.tensor("b", b)?);
        check_depths(&a.into(), &b.into(), (true, true))?;
        let mut gemm = PrenormGemm::new(a, b.t());
        if let Some(num_splits) = scalar("num_splits", num_splits, "a positive int")? {
            gemm = gemm.num_splits(num_splits);
        }
        let (d, sqr_sum) = (call.output("d", d)?, call.writable("sqr_sum", sqr_sum)?);
        call.run(|stream| gemm.run(stream, d, sqr_sum))
    })
}
