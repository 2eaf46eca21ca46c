//! Checks that operations share, so that they refuse the same things in the same words.

use crate::{DType, Device, Error, Result, Tensor};

/// The types that results are rounded to.
pub(crate) const FLOATS: &[DType] = &[DType::BF16, DType::F16, DType::F32];

/// The types of sizes, labels, lengths, ranges and page numbers.
pub(crate) const INDICES: &[DType] = &[DType::I32, DType::I64];

/// The longest axis. Kernels keep coordinates, rounded up to whole tiles, in 32 signed bits.
pub(crate) const MAX_AXIS: usize = (1 << 31) - (1 << 16);

/// The tensor is on `device`, has one of `dtypes` and has no axis past [`MAX_AXIS`].
pub(crate) fn input(
    name: &'static str,
    tensor: &Tensor<'_>,
    device: Device,
    dtypes: &[DType],
) -> Result<()> {
    let name = tensor.name_or(name);
    if tensor.device() != device {
        let found = format!("one on {}", tensor.device());
        return Err(Error::invalid(name, format!("a tensor on {device}"), found));
    }
    if !dtypes.contains(&tensor.dtype()) {
        return Err(wrong_type(name, tensor.dtype(), dtypes));
    }
    if tensor.shape().iter().any(|&size| size > MAX_AXIS) {
        return Err(wrong_shape(name, format!("axes of at most {MAX_AXIS}"), tensor));
    }
    Ok(())
}

#[cold]
fn wrong_type(name: &'static str, found: DType, dtypes: &[DType]) -> Error {
    let names: Vec<_> = dtypes.iter().map(|dtype| dtype.name()).collect();
    Error::invalid(name, format!("type {}", names.join(" or ")), found)
}

/// Plain floats that are multiplied together have one type, as in torch. Quantized ones pass.
pub(crate) fn same_floats(name: &'static str, tensor: &Tensor<'_>, other: DType) -> Result<()> {
    if tensor.dtype() != other && FLOATS.contains(&tensor.dtype()) && FLOATS.contains(&other) {
        return Err(wrong_type(tensor.name_or(name), tensor.dtype(), &[other]));
    }
    Ok(())
}

/// As [`input`], and no element is written twice.
pub(crate) fn output(
    name: &'static str,
    tensor: &Tensor<'_>,
    device: Device,
    dtypes: &[DType],
) -> Result<()> {
    input(name, tensor, device, dtypes)?;
    if !tensor.layout().is_one_to_one() {
        let found = format!("shape {:?} with strides {:?}", tensor.shape(), tensor.strides());
        return Err(Error::invalid(
            tensor.name_or(name),
            "a view whose elements do not overlap",
            found,
        ));
    }
    Ok(())
}

pub(crate) fn shape(name: &'static str, tensor: &Tensor<'_>, expected: &[usize]) -> Result<()> {
    if tensor.shape() != expected {
        return Err(wrong_shape(name, format!("shape {expected:?}"), tensor));
    }
    Ok(())
}

/// What an index along an axis is rounded up to.
pub(crate) fn alignment(name: &'static str, step: usize) -> Result<()> {
    if !(1..=MAX_AXIS).contains(&step) {
        return Err(Error::invalid(name, format!("1 to {MAX_AXIS}"), step));
    }
    Ok(())
}

/// The sizes of a tensor that must have `RANK` axes, which `axes` names, such as `"[M, K]"`.
pub(crate) fn sizes<const RANK: usize>(
    name: &'static str,
    tensor: &Tensor<'_>,
    axes: &str,
) -> Result<[usize; RANK]> {
    tensor.shape().try_into().map_err(|_| wrong_shape(name, format!("shape {axes}"), tensor))
}

/// The batch, rows and columns of one matrix or of a stack of them.
pub(crate) fn matrix_stack(name: &'static str, tensor: &Tensor<'_>) -> Result<[usize; 3]> {
    match *tensor.shape() {
        [rows, cols] => Ok([1, rows, cols]),
        _ => sizes(name, tensor, "[rows, cols] or [batch, rows, cols]"),
    }
}

/// The output shares no memory with any of the named tensors.
pub(crate) fn disjoint(
    name: &'static str,
    output: &Tensor<'_>,
    others: &[(&'static str, Option<&Tensor<'_>>)],
) -> Result<()> {
    let is_touched = |other: &&Tensor<'_>| output.may_overlap(other);
    match others.iter().find_map(|(name, other)| Some(other.filter(is_touched)?.name_or(name))) {
        Some(other) => {
            let found = format!("a view that overlaps {other}");
            Err(Error::invalid(output.name_or(name), "memory of its own", found))
        }
        None => Ok(()),
    }
}

#[cold]
pub(crate) fn wrong_shape(
    name: &'static str,
    expected: impl std::fmt::Display,
    tensor: &Tensor<'_>,
) -> Error {
    Error::invalid(tensor.name_or(name), expected, format!("shape {:?}", tensor.shape()))
}
