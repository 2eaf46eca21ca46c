//! Arrays of libraries other than torch, which arrive through `__dlpack__`. What differs between
//! those libraries is in `ferrogemm._arrays`.

use ferrogemm::{DType, Device, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::call::Object;
use crate::dlpack::{Description, VersionedTensor};
use crate::dtypes;
use crate::error::{Failure, Result};

pub fn is_array(object: &Object<'_>) -> PyResult<bool> {
    object.get_type().hasattr(intern!(object.py(), "__dlpack__"))
}

fn helpers(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    py.import(intern!(py, "ferrogemm._arrays"))
}

/// The `CUstream` that the array's library is using, if it says.
pub fn current_stream(array: &Object<'_>) -> PyResult<Option<usize>> {
    helpers(array.py())?.call_method1("current_stream", (array,))?.extract()
}

/// Converts anything that NumPy takes for a type.
pub fn dtype(name: &'static str, object: &Object<'_>) -> Result<DType> {
    let text: String = helpers(object.py())?.call_method1("type_name", (object,))?.extract()?;
    dtypes::named(name, &text)
}

/// A new row-major array of the library and the device of `like`.
pub fn empty<'py>(like: &Object<'py>, shape: &[usize], dtype: DType) -> Result<Object<'py>> {
    Ok(helpers(like.py())?.call_method1("empty", (like, shape, dtypes::name_of(dtype)))?)
}

/// An array's memory, which the capsule keeps alive.
pub struct Export<'py> {
    _capsule: Bound<'py, PyCapsule>,
    pub is_read_only: bool,
    address: u64,
    dtype: DType,
    device: Device,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl<'py> Export<'py> {
    /// On a GPU, the array's pending work is ordered before later work on `stream`.
    pub fn new(name: &'static str, array: &Object<'py>, stream: usize) -> Result<Self> {
        let exported = helpers(array.py())?.call_method1("export", (name, array, stream))?;
        let (capsule, type_name): (Object<'py>, Option<String>) = exported.extract()?;
        let foreign =
            || Failure::invalid(name, "a DLPack capsule of major version 0 or 1", "another");
        let capsule = capsule.cast_into::<PyCapsule>().map_err(|_| foreign())?;
        // SAFETY: the capsule's name gives the layout, and the capsule owns all that it points to.
        let (description, is_read_only) = unsafe {
            match capsule.pointer_checked(Some(c"dltensor_versioned")) {
                Ok(tensor) => VersionedTensor::read(tensor.cast()).ok_or_else(foreign)?,
                Err(_) => {
                    let tensor =
                        capsule.pointer_checked(Some(c"dltensor")).map_err(|_| foreign())?;
                    (tensor.cast::<Description>().as_ref(), false)
                }
            }
        };
        let dtype = match type_name {
            Some(text) => Some(dtypes::named(name, &text)?),
            None => description.dtype(),
        };
        let dtype = dtype.filter(|dtype| description.element_bits() == 8 * dtype.size());
        let dtype = dtype.ok_or_else(|| dtypes::unknown(name, "another type"))?;
        let elsewhere = || Failure::invalid(name, "an array on cpu or cuda", "one elsewhere");
        let device = description.device().ok_or_else(elsewhere)?;
        // SAFETY: as above.
        let (shape, strides) = unsafe { description.owned_layout() }.ok_or_else(|| {
            Failure::invalid(name, "an array without negative strides", "one with some")
        })?;
        let address = description.address();
        Ok(Self { _capsule: capsule, is_read_only, address, dtype, device, shape, strides })
    }

    /// # Safety
    /// The capsule must live for `'a`.
    pub unsafe fn tensor<'a>(&self, name: &'static str) -> Result<Tensor<'a>> {
        let Self { address, dtype, device, shape, strides, .. } = self;
        // SAFETY: the capsule owns the memory that it describes.
        unsafe { Tensor::from_raw_parts(*address, *dtype, *device, shape, strides) }
            .map_err(|error| Failure::about(name, error))
    }
}
