//! The dense calls of `ferrogemm.deep_gemm`.

use ferrogemm::{Gemm, Operand};
use pyo3::prelude::*;

use super::gemm::with_epilogue;
use super::recipe::Recipe;
use crate::call::{Call, Factor, Gradients, Names, Object};
use crate::error::{Failure, Result};

/// `d = alpha * a @ b + c`, where each operand is stored with K as its last axis or its first.
/// `recipes` is (recipe, recipe_a, recipe_b), or None to leave the scales' shapes unchecked.
#[pyfunction]
#[pyo3(signature = (k_is_last, a, b, d, c, alpha, recipes, settings, /))]
#[allow(clippy::too_many_arguments)]
pub fn deep_gemm_dense<'py>(
    k_is_last: (bool, bool),
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    c: Option<&Object<'py>>,
    alpha: Option<&Object<'py>>,
    recipes: Option<(Option<Object<'py>>, Option<Object<'py>>, Option<Object<'py>>)>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let (mut a, mut b) = (call.factor(Names::A, a)?, call.factor(Names::B, b)?);
        if let Some(recipes) = &recipes {
            Recipe::apply(recipes, [&mut a, &mut b], k_is_last)?;
        }
        check_depths(&a, &b, k_is_last)?;
        let (a, b) = (Operand::from(a), Operand::from(b));
        let gemm =
            Gemm::new(if k_is_last.0 { a } else { a.t() }, if k_is_last.1 { b.t() } else { b });
        let gemm = with_epilogue(call, gemm, c, alpha)?;
        let d = call.output("d", d)?;
        call.run(|stream| gemm.run(stream, d))
    })
}

/// The library would describe a mismatch in terms of transposed views that the caller never saw.
pub fn check_depths(a: &Factor<'_>, b: &Factor<'_>, k_is_last: (bool, bool)) -> Result<()> {
    let per_element = |factor: &Factor<'_>| Operand::from(*factor).values_per_element();
    let depth = |factor: &Factor<'_>, k_is_last| match *factor.values.shape() {
        [first, last] => {
            Some(per_element(factor).saturating_mul(if k_is_last { last } else { first }))
        }
        _ => None,
    };
    let found = |factor: &Factor<'_>| format!("shape {:?}", factor.values.shape());
    let Some(k) = depth(a, k_is_last.0) else {
        let expected = if k_is_last.0 { "shape [M, K]" } else { "shape [K, M]" };
        return Err(Failure::invalid("a", expected, found(a)));
    };
    if depth(b, k_is_last.1) != Some(k) {
        let k = k / per_element(b);
        let expected =
            if k_is_last.1 { format!("shape [N, {k}]") } else { format!("shape [{k}, N]") };
        return Err(Failure::invalid("b", expected, found(b)));
    }
    Ok(())
}
