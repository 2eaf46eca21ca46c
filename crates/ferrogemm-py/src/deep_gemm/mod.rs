//! What the functions behind `ferrogemm.deep_gemm` share.

mod recipe;

use ferrogemm::Operand;
pub use recipe::{Recipe, Recipes, has_packed_scales};

use crate::error::{Failure, Result};

/// Engines' own kernels read DeepGEMM's logits in vectors, past the end of a row.
pub const LOGITS_ROW_STEP: usize = 512;

/// The library would describe a mismatch in terms of transposed views that the caller never saw.
pub fn check_depths(a: &Operand<'_>, b: &Operand<'_>, k_is_last: (bool, bool)) -> Result<()> {
    let depth = |operand: &Operand<'_>, k_is_last| match *operand.values().shape() {
        [first, last] => {
            Some(operand.values_per_element().saturating_mul(if k_is_last { last } else { first }))
        }
        _ => None,
    };
    let found = |operand: &Operand<'_>| format!("shape {:?}", operand.values().shape());
    let Some(k) = depth(a, k_is_last.0) else {
        let expected = if k_is_last.0 { "shape [M, K]" } else { "shape [K, M]" };
        return Err(Failure::invalid("a", expected, found(a)));
    };
    if depth(b, k_is_last.1) != Some(k) {
        let k = k / b.values_per_element();
        let expected =
            if k_is_last.1 { format!("shape [N, {k}]") } else { format!("shape [{k}, N]") };
        return Err(Failure::invalid("b", expected, found(b)));
    }
    Ok(())
}
