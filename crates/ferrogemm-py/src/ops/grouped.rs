//! `ferrogemm.grouped_gemm`, and the `m_grouped_*` calls of `ferrogemm.deep_gemm`.

use ferrogemm::{DType, Error, GroupedGemm, Operand, RowGroups, Tensor};
use pyo3::prelude::*;

use super::recipe::{Recipe, Recipes};
use crate::call::{Call, Gradients, Names, Object, scalar};
use crate::error::{Failure, Result};

/// Multiplies each group's rows of `a` by that group's matrix of `b`, and returns the result.
///
/// `a` is [M, K] and `b` is [G, K, N], with the types and scales of `gemm`. One int32 tensor, read
/// on the device, says which rows are whose: `labels` [M], `offsets` [G + 1], `ends` [G] of groups
/// that start at multiples of `alignment`, or `counts` [G] of the live rows in an `a` [G, M, K].
/// Dead rows of the result are not written, except that zeros follow each group up to a multiple of
/// `zero_padding` rows. `expected_rows`, the typical size of a group, only steers the planner.
#[pyfunction]
#[pyo3(signature = (
    a, b, *, labels=None, offsets=None, ends=None, counts=None, alignment=None, zero_padding=None,
    expected_rows=None, out=None, out_dtype=None, settings=None
))]
#[allow(clippy::too_many_arguments)]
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
        let (a, b) = (call.factor(Names::A, a)?, call.factor(Names::B, b)?);
        let alignment = read_alignment(alignment, ends.is_some())?;
        let (name, entries) =
            one_of([("labels", labels), ("offsets", offsets), ("ends", ends), ("counts", counts)])?;
        let groups = row_groups(name, call.tensor(name, entries)?, alignment);
        let mut gemm = GroupedGemm::new(a, b, groups)
            .zero_padding(count("zero_padding", zero_padding)?.unwrap_or(1));
        if let Some(rows) = count("expected_rows", expected_rows)? {
            gemm = gemm.expected_rows(rows);
        }
        let dtype = if a.values.dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
        let shape = || super::gemm::product_shape(&a.values, &b.values);
        call.run_into(out, out_dtype, dtype, shape, |stream, out| gemm.run(stream, out))
    })
}

/// An optional argument that counts rows.
pub fn count(name: &'static str, object: Option<&Object<'_>>) -> Result<Option<usize>> {
    let value = scalar::<i64>(name, object, "an int")?;
    let to_count =
        |value| usize::try_from(value).map_err(|_| Failure::invalid(name, "0 or more", value));
    value.map(to_count).transpose()
}

fn row_groups<'a>(form: &str, entries: Tensor<'a>, alignment: usize) -> RowGroups<'a> {
    match form {
        "labels" => RowGroups::Labels(entries),
        "offsets" => RowGroups::Offsets(entries),
        "ends" => RowGroups::Ends { ends: entries, alignment },
        _ => RowGroups::Counts(entries),
    }
}

/// The only one that was given of several named arguments.
pub fn one_of<T: Copy, const COUNT: usize>(
    arguments: [(&'static str, Option<T>); COUNT],
) -> Result<(&'static str, T)> {
    let given = || arguments.iter().filter_map(|&(name, value)| Some((name, value?)));
    match (given().next(), given().count()) {
        (Some(only), 1) => Ok(only),
        (_, count) => {
            let names = arguments.map(|(name, _)| name);
            Err(Failure::invalid(names[0], format!("exactly one of {}", names.join(", ")), count))
        }
    }
}

/// The `alignment` argument, which not every description of groups has.
pub fn read_alignment(alignment: Option<&Object<'_>>, applies: bool) -> Result<usize> {
    match count("alignment", alignment)? {
        Some(step) if !applies => {
            Err(Failure::invalid("alignment", "None for this description of groups", step))
        }
        step => Ok(step.unwrap_or(1)),
    }
}

/// Gives the tensor that describes the groups the caller's name for it.
pub fn naming_groups(name: &'static str, mut error: Error) -> Error {
    if let Error::InvalidArgument { argument, .. } = &mut error
        && matches!(*argument, "labels" | "ends" | "counts" | "sizes")
    {
        *argument = name;
    }
    error
}

/// `form` is "labels", "ends" or "counts". `alignments` is that of the groups' starts and that of
/// the zeros after them. `b` is [G, N, K] if `k_is_last`, else [G, K, N].
#[pyfunction]
#[pyo3(signature = (form, k_is_last, a, b, d, layout, alignments, expected_m, recipes, settings, /))]
#[allow(clippy::too_many_arguments)]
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
        let (mut a, mut b) = (call.factor(Names::A, a)?, call.factor(Names::B, b)?);
        if let Some(recipes) = &recipes {
            Recipe::apply(recipes, [&mut a, &mut b], (true, k_is_last))?;
        }
        check_weights(&b.values, k_is_last)?;
        let name = if form == "counts" { "masked_m" } else { "grouped_layout" };
        let groups = row_groups(form, call.tensor(name, layout)?, alignments.0);
        let b = if k_is_last { Operand::from(b).t() } else { b.into() };
        let mut gemm = GroupedGemm::new(a, b, groups).zero_padding(alignments.1);
        if let Some(rows) = count("expected_m", expected_m)? {
            gemm = gemm.expected_rows(rows);
        }
        let d = call.output("d", d)?;
        call.run(|stream| gemm.run(stream, d).map_err(|error| naming_groups(name, error)))
    })
}

/// The library would describe a transposed view that the caller never saw.
fn check_weights(b: &Tensor<'_>, k_is_last: bool) -> Result<()> {
    if k_is_last && b.shape().len() != 3 {
        return Err(Failure::invalid("b", "shape [G, N, K]", format!("shape {:?}", b.shape())));
    }
    Ok(())
}
