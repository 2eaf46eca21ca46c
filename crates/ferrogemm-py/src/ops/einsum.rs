//! `ferrogemm.einsum`, and the calls of `ferrogemm.deep_gemm` that take an expression.

use ferrogemm::internals::{Operation, Output, QuantizePacked, WordOrder};
use ferrogemm::{DType, Einsum};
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
        call.write(&following_recipe(call, expr, [a, b], c, recipe)?, [("d", d)])
    })
}

/// The same product, rounded to BF16 and then split into E4M3 `d` and packed scales `sfd`.
#[pyfunction]
pub fn deep_gemm_quantized_einsum<'py>(
    expr: &Object<'py>,
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    sfd: &Object<'py>,
    use_128x4_sfd_layout: bool,
    c: Option<&Object<'py>>,
    recipe: &Object<'py>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let einsum = following_recipe(call, expr, [a, b], c, Some(recipe))?;
        let shape = einsum.output_shape().to_vec();
        let rounded = call.empty(&Output { dtype: DType::BF16, shape })?;
        let (x, values) = (call.tensor("d", &rounded)?, call.tensor("d", d)?);
        let words = call.tensor("d's scales", sfd)?;
        // SGLang's fork has no switch, and tells the tiles by their four axes.
        let is_tiled = use_128x4_sfd_layout || words.shape().len() == 4;
        let quantize =
            QuantizePacked::new(x, if is_tiled { WordOrder::Tiles } else { WordOrder::Rows });
        // A mistake in the outputs must show before the product is launched.
        quantize.validate([&values, &words], x.device())?;
        call.write(&einsum, [("d", &rounded)])?;
        call.write(&quantize, [("d", d), ("d's scales", sfd)])
    })
}

fn following_recipe<'a, 'py>(
    call: &'a Call<'py>,
    expr: &Object<'py>,
    [a, b]: [&'a Object<'py>; 2],
    c: Option<&'a Object<'py>>,
    recipe: Option<&Object<'py>>,
) -> Result<Einsum<'a>> {
    let (mut a, mut b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
    let expr = text(expr)?;
    let mut einsum = Einsum::new(&expr, a, b)?;
    if recipe.is_some() {
        Recipe::apply_along([recipe, None, None], [&mut a, &mut b], einsum.matrix_axes())?;
        if has_packed_scales(&a) || has_packed_scales(&b) {
            einsum = Einsum::new(&expr, a, b)?;
        }
    }
    Ok(einsum.given(call.optional("c", c)?, Einsum::c))
}

fn text(expr: &Object<'_>) -> Result<PyBackedStr> {
    expr.extract().map_err(|_| Failure::wrong_class("expr", "a str", expr))
}
