//! `ferrogemm.einsum`, and the calls of `ferrogemm.deep_gemm` that take an expression.

use ferrogemm::Einsum;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::call::{Call, Gradients, Names, Object};
use crate::deep_gemm::{Recipe, has_packed_scales};
use crate::error::{Failure, Result};
use crate::options::Given;

/// Computes `einsum(expr, a, b) + c`, summed in FP32 and rounded once, and returns it.
///
/// `expr` is a product of two matrices with at most one more axis, which both operands have and
/// the result keeps ("bhr,hdr->bhd") or sums over ("bmk,bnk->mn"). Operands, `c` and the result's
/// type are as for `gemm`; scales have their axes in their values' order.
#[pyfunction]
#[pyo3(signature = (expr, a, b, *, out=None, c=None, out_dtype=None, settings=None))]
pub fn einsum<'py>(
    expr: &Object<'py>,
    a: &Object<'py>,
    b: &Object<'py>,
    out: Option<&Object<'py>>,
    c: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(a.py(), settings, Gradients::Refuse, |call| {
        let (a, b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
        let einsum = Einsum::new(&text(expr)?, a, b)?.given(call.optional("c", c)?, Einsum::c);
        call.run(&einsum, ["out"], out, out_dtype)
    })
}

/// `d = einsum(expr, a, b) + c`. A `recipe` demands quantized operands whose scales follow it.
#[pyfunction]
pub fn deep_gemm_einsum<'py>(
    expr: &Object<'py>,
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    c: Option<&Object<'py>>,
    recipe: Option<&Object<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let (mut a, mut b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
        let expr = text(expr)?;
        let mut einsum = Einsum::new(&expr, a, b)?;
        if recipe.is_some() {
            Recipe::apply_along([recipe, None, None], [&mut a, &mut b], einsum.matrix_axes())?;
            if has_packed_scales(&a) || has_packed_scales(&b) {
                einsum = Einsum::new(&expr, a, b)?;
            }
        }
        call.write(&einsum.given(call.optional("c", c)?, Einsum::c), [("d", d)])
    })
}

fn text(expr: &Object<'_>) -> Result<PyBackedStr> {
    expr.extract().map_err(|_| Failure::wrong_class("expr", "a str", expr))
}
