//! `ferrogemm.k_grouped_gemm`, and the `k_grouped_*` calls of `ferrogemm.deep_gemm`.

use ferrogemm::{DType, KGroupedGemm, KGroups, Operand};
use pyo3::prelude::*;

use super::grouped::{naming_groups, one_of, read_alignment};
use super::recipe::Recipe;
use crate::call::{Call, Gradients, Names, Object};
use crate::error::{Failure, Result};

/// Computes `a[:, K of g] @ b[K of g, :] + c[g]` for each group `g`, and returns them as [G, M, N].
///
/// `a` is [M, K] and `b` is [K, N], both BF16, FP16, block FP8 or MXFP8. One int32 tensor, read on
/// the device, divides K: `sizes` [G] or `ends` [G] of groups that start at multiples of
/// `alignment`, or `offsets` [G + 1]. Each group starts a new block of scales, which is 128 values
/// for FP32 scales and 32 for E8M0, whose alignment is at most 32. Given `out`, an operand may be a vector of the groups'
/// row-major [M, K_g] or [N, K_g] blocks. `c` may be `out`. A new result is FP32 by default.
#[pyfunction]
#[pyo3(signature = (
    a, b, *, sizes=None, offsets=None, ends=None, alignment=None, out=None, c=None, out_dtype=None,
    settings=None
))]
#[allow(clippy::too_many_arguments)]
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
        let (a, b) = (call.factor(Names::A, a)?, call.factor(Names::B, b)?);
        let alignment = read_alignment(alignment, offsets.is_none())?;
        let (name, entries) = one_of([("sizes", sizes), ("offsets", offsets), ("ends", ends)])?;
        let entries = call.tensor(name, entries)?;
        let groups = match name {
            "sizes" => KGroups::Sizes { sizes: entries, alignment },
            "ends" => KGroups::Ends { ends: entries, alignment },
            _ => KGroups::Offsets(entries),
        };
        let gemm = KGroupedGemm::new(a, b, groups);
        let gemm = call.optional("c", c)?.map_or(gemm, |c| gemm.c(c));

        let shapes = [a.values.shape(), b.values.shape()];
        if out.is_none() && shapes.iter().any(|shape| shape.len() == 1) {
            return Err(Failure::invalid("out", "a tensor, since an operand is packed", "None"));
        }
        // Arguments that do not fit get an empty output, and then the library's complaint.
        let shape = || match (shapes, entries.shape()) {
            ([&[m, a_k], &[b_k, n]], &[len, ..]) if a_k == b_k => {
                vec![len.saturating_sub(offsets.is_some().into()), m, n]
            }
            ([&[m, _], &[_, n]], _) => vec![0, m, n],
            _ => vec![0],
        };
        call.run_into(out, out_dtype, DType::F32, shape, |stream, out| gemm.run(stream, out))
    })
}

/// The operands are packed, with scales [M or N, blocks], or else [K, M] and [K, N]. `layout`
/// holds ends or sizes. `recipe` is None for operands without scales.
#[pyfunction]
#[pyo3(signature = (is_packed, a, b, d, c, layout, has_ends, alignment, recipe, settings, /))]
#[allow(clippy::too_many_arguments)]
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
        let (mut a, mut b) = (call.factor(Names::A, a)?, call.factor(Names::B, b)?);
        if let Some(recipe) = recipe {
            Recipe::apply_to_groups(recipe, [&mut a, &mut b])?;
        }
        if !is_packed && a.values.shape().len() != 2 {
            let found = format!("shape {:?}", a.values.shape());
            return Err(Failure::invalid("a", "shape [K, M]", found));
        }
        let entries = call.tensor("grouped_layout", layout)?;
        let groups = match has_ends {
            true => KGroups::Ends { ends: entries, alignment },
            false => KGroups::Sizes { sizes: entries, alignment },
        };
        let (a, b) = (Operand::from(a), Operand::from(b));
        let (a, b) = if is_packed { (a, b.t()) } else { (a.t(), b) };
        let gemm = KGroupedGemm::new(a, b, groups);
        let gemm = call.optional("c", c)?.map_or(gemm, |c| gemm.c(c));
        let d = call.output("d", d)?;
        call.run(|stream| {
            gemm.run(stream, d).map_err(|error| naming_groups("grouped_layout", error))
        })
    })
}
