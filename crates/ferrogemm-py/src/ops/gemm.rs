//! `ferrogemm.gemm`, and the dense calls of `ferrogemm.deep_gemm`.

use ferrogemm::Gemm;
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Names, Object};
use crate::deep_gemm::{Recipe, Recipes, check_depths};
use crate::error::Result;
use crate::options::{Given, float};

/// Computes `alpha * a @ b + c + bias`, summed in FP32 and rounded once, and returns it.
///
/// `a` is [M, K] and `b` is [K, N], in any strides; weights stored as [N, K] go in as `w.T`. Both
/// are BF16, both FP16, or `b` is quantized in any format and `a` is anything. `a` may have a
/// leading batch axis, which `b` either has too or shares. `c` has the result's shape and may be
/// `out`; `bias` is [N]. Without `out` or `out_dtype` the result has the type of a plain `a`, or BF16.
#[pyfunction]
#[pyo3(signature = (a, b, *, out=None, c=None, bias=None, alpha=None, out_dtype=None, settings=None))]
#[pyo3(
    text_signature = "(a, b, *, out=None, c=None, bias=None, alpha=1.0, out_dtype=None, settings=None)"
)]
pub fn gemm<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    out: Option<&Object<'py>>,
    c: Option<&Object<'py>>,
    bias: Option<&Object<'py>>,
    alpha: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(a.py(), settings, Gradients::Refuse, |call| {
        let (a, b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
        call.rehearse_product([&a, &b], None, out_dtype)?;
        let gemm = Gemm::new(a, b)
            .given(float("alpha", alpha)?, Gemm::alpha)
            .given(call.optional("c", c)?, Gemm::c)
            .given(call.optional("bias", bias)?, Gemm::bias);
        call.run(&gemm, ["out"], out, out_dtype)
    })
}

/// `d = alpha * a @ b + c`, where each operand is stored with K as its last axis or its first.
/// `recipes` is (recipe, recipe_a, recipe_b), or None to leave the scales' shapes unchecked.
#[pyfunction]
pub fn deep_gemm_dense<'py>(
    k_is_last: (bool, bool),
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    c: Option<&Object<'py>>,
    alpha: Option<&Object<'py>>,
    recipes: Option<Recipes<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let (mut a, mut b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
        if let Some(recipes) = &recipes {
            Recipe::apply(recipes, [&mut a, &mut b], k_is_last)?;
        }
        check_depths(&a, &b, k_is_last)?;
        let gemm =
            Gemm::new(if k_is_last.0 { a } else { a.t() }, if k_is_last.1 { b.t() } else { b })
                .given(float("alpha", alpha)?, Gemm::alpha)
                .given(call.optional("c", c)?, Gemm::c);
        call.write(&gemm, [("d", d)])
    })
}
