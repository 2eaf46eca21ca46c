//! `ferrogemm.deep_gemm.tf32_hc_prenorm_gemm` and its dual form.

use ferrogemm::PrenormGemm;
use ferrogemm::internals::DualPrenormGemm;
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object};
use crate::deep_gemm::check_depths;
use crate::error::{Failure, Result};
use crate::options::{Given, scalar};

/// `d = a @ b.T` in TF32, and the sum of squares of each row of `a`.
#[pyfunction]
pub fn deep_gemm_prenorm<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    sqr_sum: &Object<'py>,
    num_splits: Option<&Object<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        call.write(&projection(call, a, b, num_splits)?, [("d", d), ("sqr_sum", sqr_sum)])
    })
}

/// The same, and `d2 = a @ b2.T`.
#[pyfunction]
pub fn deep_gemm_dual_prenorm<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    b2: &Object<'py>,
    d: &Object<'py>,
    d2: &Object<'py>,
    sqr_sum: &Object<'py>,
    num_splits: Option<&Object<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let first = projection(call, a, b, num_splits)?;
        let (like, b2) = (call.tensor("b", b)?, call.tensor("b2", b2)?);
        if b2.shape() != like.shape() {
            let [expected, found] = [like, b2].map(|b| format!("shape {:?}", b.shape()));
            return Err(Failure::invalid("b2", expected, found));
        }
        let both = DualPrenormGemm::new(first, b2.t());
        call.write(&both, [("d", d), ("d2", d2), ("sqr_sum", sqr_sum)])
    })
}

fn projection<'a, 'py>(
    call: &'a Call<'py>,
    a: &'a Object<'py>,
    b: &'a Object<'py>,
    num_splits: Option<&Object<'py>>,
) -> Result<PrenormGemm<'a>> {
    let (a, b) = (call.tensor("a", a)?, call.tensor("b", b)?);
    check_depths(&a.into(), &b.into(), (true, true))?;
    Ok(PrenormGemm::new(a, b.t())
        .given(scalar("num_splits", num_splits, "a positive int")?, PrenormGemm::num_splits))
}
