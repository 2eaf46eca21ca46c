//! `ferrogemm.k_grouped_gemm`, and the `k_grouped_*` calls of `ferrogemm.deep_gemm`.

use ferrogemm::{KGroupedGemm, KGroups};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Names, Object};
use crate::deep_gemm::Recipe;
use crate::error::{Failure, Result};
use crate::options::{Given, group_alignment, one_of};

/// Computes `a[:, K of g] @ b[K of g, :] + c[g]` for each group `g`, and returns them as [G, M, N].
///
/// `a` is [M, K] and `b` is [K, N], both BF16, FP16, block FP8 or MXFP8. One integer tensor, read on
/// the device, divides K: `sizes` [G] or `ends` [G] of groups that start at multiples of
/// `alignment`, or `offsets` [G + 1]. Each group starts a new block of scales, which is 128 values
/// for FP32 scales and 32 for E8M0, whose alignment is at most 32. Given `out`, an operand may be a
/// vector of the groups' row-major [M, K_g] or [N, K_g] blocks. `c` may be `out`. A new result is
/// FP32 by default.
#[pyfunction]
#[pyo3(signature = (
    a, b, *, sizes=None, offsets=None, ends=None, alignment=None, out=None, c=None, out_dtype=None,
    settings=None
))]
pub fn k_grouped_gemm<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    sizes: Option<&Object<'py>>,
    offsets: Option<&Object<'py>>,
    ends: Option<&Object<'py>>,
    alignment: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    c: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(a.py(), settings, Gradients::Refuse, |call| {
        let (a, b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
        let alignment = group_alignment(alignment, offsets.is_none())?;
        let (name, entries) = one_of([("sizes", sizes), ("offsets", offsets), ("ends", ends)])?;
        let entries = call.tensor(name, entries)?;
        let groups = match name {
            "sizes" => KGroups::Sizes { sizes: entries, alignment },
            "ends" => KGroups::Ends { ends: entries, alignment },
            _ => KGroups::Offsets(entries),
        };
        let gemm = KGroupedGemm::new(a, b, groups).given(call.optional("c", c)?, KGroupedGemm::c);
        call.run(&gemm, ["out"], out, out_dtype)
    })
}

/// The operands are packed, with scales [M or N, blocks], or else [K, M] and [K, N]. `layout`
/// holds ends or sizes. `recipe` is None for operands without scales.
#[pyfunction]
pub fn deep_gemm_k_grouped<'py>(
    is_packed: bool,
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    c: Option<&Object<'py>>,
    layout: &Object<'py>,
    has_ends: bool,
    alignment: usize,
    recipe: Option<&Object<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let (mut a, mut b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
        if let Some(recipe) = recipe {
            Recipe::apply_to_groups(recipe, [&mut a, &mut b])?;
        }
        if !is_packed && a.values().shape().len() != 2 {
            let found = format!("shape {:?}", a.values().shape());
            return Err(Failure::invalid("a", "shape [K, M]", found));
        }
        let entries = call.tensor("grouped_layout", layout)?;
        let groups = match has_ends {
            true => KGroups::Ends { ends: entries, alignment },
            false => KGroups::Sizes { sizes: entries, alignment },
        };
        let (a, b) = if is_packed { (a, b.t()) } else { (a.t(), b) };
        let gemm = KGroupedGemm::new(a, b, groups).given(call.optional("c", c)?, KGroupedGemm::c);
        call.write(&gemm, [("d", d)])
    })
}
