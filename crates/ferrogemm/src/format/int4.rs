//! INT4: the checks of its scales and zero points, which have one entry for each group of a row.

use super::{Format, Misfit, Operand, Role, Scales};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Result, Tensor};

/// The zero point of a format that stores none.
pub(crate) const INT4_MIDDLE: u8 = 8;
/// The largest code, and so the mask of one.
pub(crate) const INT4_LARGEST: u8 = 15;
/// How many values along K may share a scale. Where two sizes fit a shape, they mean the same.
pub(super) const GROUPS: [usize; 3] = [128, 64, 32];
pub(super) const SCALE_TYPES: &[DType] = &[DType::BF16, DType::F16];

/// As [`Scales::new`], once the type of the `scales` is known to suit.
pub(super) fn scales(
    operand: &Operand<'_>,
    scales: &Tensor<'_>,
    values: &[usize],
    role: Role,
    device: Device,
) -> std::result::Result<Scales, Misfit> {
    let (batch, matrix) = values.split_at(values.len() - 2);
    let [rows, bytes] = role.order([matrix[0], matrix[1]]);
    let stated = operand.format.map(|format| role.orient_format(format));
    if let Some(found) = operand.format.filter(|_| !stated.is_some_and(Format::runs_along_rows)) {
        return Err(Error::unsupported(role.values, "INT4 whose groups run along K", found).into());
    }
    let is_possible = |&group: &usize| stated.is_none_or(|format| format.block()[1] == group);
    let groups = GROUPS.into_iter().filter(is_possible);
    let sizes = |group: usize| role.order([rows, (2 * bytes).div_ceil(group)]);
    let fits = |&group: &usize| scales.shape().strip_prefix(batch) == Some(&sizes(group));
    let Some(group) = groups.clone().find(fits) else {
        let describe =
            |group| format!("{:?} for groups of {group}", [batch, &sizes(group)].concat());
        let shapes = Vec::from_iter(groups.map(describe)).join(" or ");
        let expected = format!("shape {shapes}, for values of shape {values:?}");
        return Err(Misfit::Other(check::wrong_shape(role.scales, expected, scales)));
    };
    if let Some(block) = operand.scale_block.filter(|&block| block != group) {
        return Err(Error::invalid("scale_block", group, block).into());
    }
    let has_zero_points = operand.zero_points.is_some();
    let format = Format { has_zero_points, ..Format::of(DType::I4x2, scales.dtype(), [1, group]) };
    let orient = |tensor: &Tensor<'_>| role.orient(Matrices::of(tensor));
    let zero_points = zero_points(operand, scales, device)?.map(orient);
    Ok(Scales { zero_points, ..Scales::of(orient(scales), format) })
}

fn zero_points<'o, 'a>(
    operand: &'o Operand<'a>,
    scales: &Tensor<'_>,
    device: Device,
) -> Result<Option<&'o Tensor<'a>>> {
    let given = operand.zero_points.as_ref();
    if let Some(format) = operand.format.filter(|format| format.has_zero_points != given.is_some())
    {
        let [expected, found] =
            if given.is_some() { ["none", "a tensor"] } else { ["a tensor", "none"] };
        return Err(Error::invalid("zero_points", format!("{expected}, for {format}"), found));
    }
    if let Some(zero_points) = given {
        check::input("zero_points", zero_points, device, &[DType::U8])?;
        check::shape("zero_points", zero_points, scales.shape())?;
    }
    Ok(given)
}
