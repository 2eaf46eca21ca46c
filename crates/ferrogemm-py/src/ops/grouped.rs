//! `ferrogemm.grouped_gemm`, and the `m_grouped_*` calls of `ferrogemm.deep_gemm`.

use ferrogemm::{GroupedGemm, RowGroups, Tensor};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Names, Object};
use crate::deep_gemm::{Recipe, Recipes};
use crate::error::{Failure, Result};
use crate::options::{Given, count, group_alignment, one_of};

/// Multiplies each group's rows of `a` by that group's matrix of `b`, and returns the result.
///
/// `a` is [M, K] and `b` is [G, K, N], with the types and scales of `gemm`. One integer tensor, read
/// on the device, says which rows are whose: `labels` [M], `offsets` [G + 1], `ends` [G] of groups
/// that start at multiples of `alignment`, or `counts` [G] of the live rows in an `a` [G, M, K].
/// Dead rows of the result are not written, except that zeros follow each group up to a multiple of
/// `zero_padding` rows. `expected_rows`, the typical size of a group, only steers the planner.
#[pyfunction]
#[pyo3(signature = (
    a, b, *, labels=None, offsets=None, ends=None, counts=None, alignment=None, zero_padding=None,
    expected_rows=None, out=None, out_dtype=None, settings=None
))]
pub fn grouped_gemm<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    labels: Option<&Object<'py>>,
    offsets: Option<&Object<'py>>,
    ends: Option<&Object<'py>>,
    counts: Option<&Object<'py>>,
    alignment: Option<&Object<'py>>,
    zero_padding: Option<&Object<'py>>,
    expected_rows: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(a.py(), settings, Gradients::Refuse, |call| {
        let (a, b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
        let alignment = group_alignment(alignment, ends.is_some())?;
        let (name, entries) =
            one_of([("labels", labels), ("offsets", offsets), ("ends", ends), ("counts", counts)])?;
        let groups = row_groups(name, call.tensor(name, entries)?, alignment);
        call.rehearse_product([&a, &b], labels, out_dtype)?;
        let gemm = GroupedGemm::new(a, b, groups)
            .given(count("zero_padding", zero_padding)?, GroupedGemm::zero_padding)
            .given(count("expected_rows", expected_rows)?, GroupedGemm::expected_rows);
        call.run(&gemm, ["out"], out, out_dtype)
    })
}

fn row_groups<'a>(form: &str, entries: Tensor<'a>, alignment: usize) -> RowGroups<'a> {
    match form {
        "labels" => RowGroups::Labels(entries),
        "offsets" => RowGroups::Offsets(entries),
        "ends" => RowGroups::Ends { ends: entries, alignment },
        _ => RowGroups::Counts(entries),
    }
}

/// `form` is "labels", "ends" or "counts". `alignments` is that of the groups' starts and that of
/// the zeros after them. `b` is [G, N, K] if `k_is_last`, else [G, K, N].
#[pyfunction]
pub fn deep_gemm_m_grouped<'py>(
    form: &str,
    k_is_last: bool,
    a: &Object<'py>,
    b: &Object<'py>,
    d: &Object<'py>,
    layout: &Object<'py>,
    alignments: (usize, usize),
    expected_m: Option<&Object<'py>>,
    recipes: Option<Recipes<'py>>,
    settings: &Object<'py>,
) -> Result<()> {
    Call::with(a.py(), Some(settings), Gradients::Ignore, |call| {
        let (mut a, mut b) = (call.operand(Names::A, a)?, call.operand(Names::B, b)?);
        if let Some(recipes) = &recipes {
            Recipe::apply(recipes, [&mut a, &mut b], (true, k_is_last))?;
        }
        check_weights(&b.values(), k_is_last)?;
        let name = if form == "counts" { "masked_m" } else { "grouped_layout" };
        let groups = row_groups(form, call.tensor(name, layout)?, alignments.0);
        let gemm = GroupedGemm::new(a, if k_is_last { b.t() } else { b }, groups)
            .zero_padding(alignments.1)
            .given(count("expected_m", expected_m)?, GroupedGemm::expected_rows);
        call.write(&gemm, [("d", d)])
    })
}

/// The library would describe a transposed view that the caller never saw.
fn check_weights(b: &Tensor<'_>, k_is_last: bool) -> Result<()> {
    if k_is_last && b.shape().len() != 3 {
        return Err(Failure::invalid("b", "shape [G, N, K]", format!("shape {:?}", b.shape())));
    }
    Ok(())
}
