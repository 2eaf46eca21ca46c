//! `ferrogemm.deep_gemm.tf32_hc_prenorm_gemm`.

use ferrogemm::PrenormGemm;
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object};
use crate::deep_gemm::check_depths;
use crate::error::Result;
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
        let (a, b) = (call.tensor("a", a)?, call.tensor("b", b)?);
        check_depths(&a.into(), &b.into(), (true, true))?;
        let gemm = PrenormGemm::new(a, b.t())
            .given(scalar("num_splits", num_splits, "a positive int")?, PrenormGemm::num_splits);
        call.write(&gemm, [("d", d), ("sqr_sum", sqr_sum)])
    })
}
