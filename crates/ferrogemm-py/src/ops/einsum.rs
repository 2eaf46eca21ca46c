//! `ferrogemm.einsum`, and the calls of `ferrogemm.deep_gemm` that take an expression.

use ferrogemm::{DType, Einsum};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use super::recipe::Recipe;
use crate::call::{Call, Factor, Gradients, Names, Object};
use crate::error::{Failure, Result};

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
        let (a, b) = (call.factor(Names::A, a)?, call.factor(Names::B, b)?);
        let einsum = read(call, expr, [a, b], c)?;
        let dtype = if a.values.dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
        let shape = || einsum.output_shape().to_vec();
        call.run_into(out, out_dtype, dtype, shape, |stream, out| einsum.run(stream, out))
    })
}

/// `d = einsum(expr, a, b) + c`. A `recipe` demands quantized operands whose scales follow it.
#[pyfunction]
#[pyo3(signature = (expr, a, b, d, c, recipe, settings, /))]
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
        let (mut a, mut b) = (call.factor(Names::A, a)?, call.factor(Names::B, b)?);
        let mut einsum = read(call, expr, [a, b], c)?;
        if recipe.is_some() {
            Recipe::apply_along([recipe, None, None], [&mut a, &mut b], einsum.matrix_axes())?;
            if a.scale_block.or(b.scale_block).is_some() {
                einsum = read(call, expr, [a, b], c)?;
            }
        }
        let d = call.output("d", d)?;
        call.run(|stream| einsum.run(stream, d))
    })
}

fn read<'a, 'py>(
    call: &'a Call<'py>,
    expr: &Object<'py>,
    [a, b]: [Factor<'a>; 2],
    c: Option<&'a Object<'py>>,
) -> Result<Einsum<'a>> {
    let text = expr.extract::<PyBackedStr>();
    let einsum =
        Einsum::new(&text.map_err(|_| Failure::wrong_class("expr", "a str", expr))?, a, b)?;
    Ok(call.optional("c", c)?.map_or(einsum, |c| einsum.c(c)))
}
