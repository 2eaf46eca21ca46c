//! `ferrogemm.Format`.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyType;

use crate::call::{Call, Gradients, Object};
use crate::dtypes;
use crate::error::{Failure, Result};

/// How a quantized matrix stands for its numbers.
///
/// `name` is one that `quantize` takes, such as "mxfp4" or "int4_g32_zp", or the parts, as in "e4m3_e8m0_1x128",
/// where a side of "all" spans its axis. Either may end in ".T". An operand's format is inferred
/// from its tensors, unless its tuple ends with a Format: `(values, scales, format)`.
#[pyclass(module = "ferrogemm", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
pub struct Format(pub ferrogemm::Format);

#[pymethods]
impl Format {
    #[new]
    fn new(name: &Object<'_>) -> Result<Self> {
        Self::read("name", name).map(Self)
    }

    /// The format that an operand has, stated or inferred, or None for a tensor of plain floats.
    #[staticmethod]
    fn of(operand: &Object<'_>) -> Result<Option<Self>> {
        Call::with(operand.py(), None, Gradients::Ignore, |call| {
            Ok(call.lone_operand(operand)?.format()?.map(Self))
        })
    }

    /// The type of the values: "e4m3", "e5m2", "e2m1x2" for pairs of FP4 or "i4x2" for pairs of INT4.
    #[getter]
    fn element(&self) -> &'static str {
        self.0.element().name()
    }

    /// The type of one scale: "f32", "e8m0", "e4m3", "bf16" or "f16".
    #[getter]
    fn scale(&self) -> &'static str {
        self.0.scale().name()
    }

    /// The rows and columns of values that share a scale, where None is a whole axis.
    #[getter]
    fn block(&self) -> (Option<usize>, Option<usize>) {
        self.0.block().map(|side| (side != ferrogemm::Format::WHOLE).then_some(side)).into()
    }

    /// Whether each block has a zero point of its own, as INT4 may.
    #[getter]
    fn has_zero_points(&self) -> bool {
        self.0.has_zero_points()
    }

    /// The format of the transposed matrix.
    #[getter(T)]
    fn transposed(&self) -> Self {
        Self(self.0.t())
    }

    /// torch.compile can read an attribute, but cannot call `str`.
    #[getter]
    fn _name(&self) -> String {
        self.0.to_string()
    }

    /// The types of new values and scales, as torch names them.
    #[getter]
    fn _new_types(&self) -> [&'static str; 2] {
        [self.0.element(), self.0.scale()].map(dtypes::of_new_tensor).map(dtypes::name_of)
    }

    /// The rows and columns of the numbers that one element holds.
    #[getter]
    fn _packing(&self) -> [usize; 2] {
        let count = self.0.element().values_per_element();
        self.0.value_shape(count, count).map(|elements| count / elements)
    }

    #[getter]
    fn _takes_tensor_scale(&self) -> bool {
        self.0.takes_tensor_scale()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, (String,)) {
        (py.get_type::<Self>(), (self._name(),))
    }

    fn __str__(&self) -> String {
        self._name()
    }

    fn __repr__(&self) -> String {
        format!("Format('{}')", self.0)
    }
}

impl Format {
    /// `None` for any other kind of object.
    pub fn cast(object: &Object<'_>) -> Option<ferrogemm::Format> {
        object.cast::<Self>().ok().map(|format| format.get().0)
    }

    /// Reads a Format, or the name of one.
    pub fn read(argument: &'static str, object: &Object<'_>) -> Result<ferrogemm::Format> {
        if let Some(format) = Self::cast(object) {
            return Ok(format);
        }
        let wrong = |_| Failure::wrong_class(argument, "a ferrogemm.Format or its name", object);
        let name = object.extract::<PyBackedStr>().map_err(wrong)?;
        name.parse().map_err(|error| Failure::about(argument, error))
    }
}
