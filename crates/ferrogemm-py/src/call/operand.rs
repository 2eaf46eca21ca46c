//! Operands: a tensor, or `(values, scales[, tensor_scale][, format])`. Under a format of INT4, zero
//! points or `None` take the place of the tensor scale.

use ferrogemm::{DType, Operand};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::{Call, Object};
use crate::error::{Failure, Result};
use crate::format::Format;
use crate::options::Given;

/// What messages call the parts of a quantized operand.
#[derive(Clone, Copy)]
pub struct Names {
    pub values: &'static str,
    pub scales: &'static str,
}

impl Names {
    pub const A: Self = Self { values: "a", scales: "a's scales" };
    pub const B: Self = Self { values: "b", scales: "b's scales" };
    pub const ALONE: Self = Self { values: "values", scales: "scales" };
}

impl<'py> Call<'py> {
    pub fn operand<'a>(&'a self, names: Names, object: &'a Object<'py>) -> Result<Operand<'a>> {
        let Some(length) = sequence_length(object) else {
            return Ok(self.tensor(names.values, object)?.into());
        };
        let format = if length > 2 { Format::cast(&item(object, length - 1)?) } else { None };
        let tensors = length - usize::from(format.is_some());
        if !(2..=3).contains(&tensors) {
            let expected = "a pair (values, scales), which a tensor scale or zero points and a Format may follow";
            let found = format!("a sequence of length {length}");
            return Err(Failure::invalid(names.values, expected, found));
        }
        let part = |index| item(object, index).map(|part| self.keep(part));
        self.scaled(
            names,
            [part(0)?, part(1)?],
            (tensors == 3).then(|| part(2)).transpose()?,
            format,
        )
    }

    /// A quantized operand from its parts. The format says what a `third` one is.
    #[inline(always)]
    pub fn scaled<'a>(
        &'a self,
        names: Names,
        [values, scales]: [&'a Object<'py>; 2],
        third: Option<&'a Object<'py>>,
        format: Option<ferrogemm::Format>,
    ) -> Result<Operand<'a>> {
        let mut operand =
            Operand::scaled(self.tensor(names.values, values)?, self.tensor(names.scales, scales)?);
        if format.is_some_and(|format| format.element() == DType::I4x2) {
            let given = third.filter(|bytes| !bytes.is_none());
            operand = operand.given(self.optional("zero_points", given)?, Operand::zero_points);
        } else if let Some(scale) = third {
            operand = operand.tensor_scale(self.tensor("tensor_scale", scale)?);
        }
        Ok(format.map_or(operand, |format| operand.with_format(format)))
    }

    /// An operand outside any product, where nothing else says which axis its pairs of FP4 lie along.
    pub fn lone_operand<'a>(&'a self, object: &'a Object<'py>) -> Result<Operand<'a>> {
        let is_marked = sequence_length(object).is_some()
            && object.hasattr(intern!(self.py, "_is_transposed"))?;
        if !is_marked {
            return self.operand(Names::ALONE, object);
        }
        Ok(self.operand(Names::ALONE, self.keep(object.getattr("T")?))?.t())
    }
}

/// `None` for anything but a tuple or a list.
pub(super) fn sequence_length(object: &Object<'_>) -> Option<usize> {
    let of_list = || object.cast::<PyList>().ok().map(|list| list.len());
    object.cast::<PyTuple>().ok().map(|tuple| tuple.len()).or_else(of_list)
}

pub(super) fn item<'py>(sequence: &Object<'py>, index: usize) -> PyResult<Object<'py>> {
    match sequence.cast::<PyTuple>() {
        Ok(tuple) => tuple.get_item(index),
        Err(_) => sequence.get_item(index),
    }
}
