//! From a torch tensor to a view of its memory.

use ferrogemm::{DType, Device, Tensor};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;

use super::Torch;
use super::exchange::ExchangeApi;
use crate::call::Object;
use crate::error::{Failure, Result};

/// How tensors of one class are read.
#[derive(Clone, Copy)]
pub enum Reader {
    /// One C call, from torch 2.10 on.
    Exchange(&'static ExchangeApi),
    Attributes,
}

impl Reader {
    /// Hands `then` a view of `object`, which must be the one that [`Torch::reader`] chose this
    /// reader for. Inlined so, the view is built in place instead of being copied at each step.
    #[inline(always)]
    pub fn read<'a, T>(
        self,
        torch: &Torch,
        name: &'static str,
        object: &'a Object<'_>,
        then: impl FnOnce(Tensor<'a>) -> Result<T>,
    ) -> Result<T> {
        if let Self::Exchange(api) = self
            && let Some(tensor) = read_exchange(api, object)
        {
            refuse_negated(name, object, tensor.dtype())?;
            return then(tensor);
        }
        let tensor = read_attributes(torch, name, object)?;
        refuse_negated(name, object, tensor.dtype())?;
        then(tensor)
    }

    /// The `CUstream` that torch is using on this thread for a device.
    pub fn current_stream(self, py: Python<'_>, torch: &Torch, ordinal: u32) -> PyResult<usize> {
        match self {
            Self::Exchange(api) => api.current_stream(py, ordinal),
            Self::Attributes => {
                let method = intern!(py, "_cuda_getCurrentRawStream");
                torch.internals.bind(py).call_method1(method, (ordinal,))?.extract()
            }
        }
    }
}

/// Its memory holds the opposite of its values, and neither way of reading says so. torch cannot
/// negate FP8.
fn refuse_negated(name: &'static str, object: &Object<'_>, dtype: DType) -> Result<()> {
    if !matches!(dtype, DType::E4M3 | DType::E5M2 | DType::E8M0)
        && object.call_method0(intern!(object.py(), "is_neg"))?.is_truthy()?
    {
        let found = "a lazily negated view (call resolve_neg() on it)";
        return Err(Failure::invalid(name, "a tensor that stores its values", found));
    }
    Ok(())
}

/// Reads ordinary tensors. Anything doubtful is left to [`read_attributes`], which can explain it.
#[inline(always)]
fn read_exchange<'a>(api: &ExchangeApi, object: &'a Object<'_>) -> Option<Tensor<'a>> {
    // SAFETY: the table came from the object's class.
    let description = unsafe { api.describe(object) }?;
    let (address, dtype, device) =
        (description.address(), description.dtype()?, description.device()?);
    // SAFETY: no Python code runs here. The tensor owns the memory that it describes and lives
    // for 'a; after that, torch reuses the memory only in stream order.
    unsafe {
        let (shape, strides) = description.layout()?;
        if may_lack_memory(address, shape) {
            return None;
        }
        Tensor::from_raw_parts(address, dtype, device, shape, strides).ok()
    }
}

#[inline(never)]
fn read_attributes<'a>(
    torch: &Torch,
    name: &'static str,
    object: &'a Object<'_>,
) -> Result<Tensor<'a>> {
    let py = object.py();
    let dtype = torch.dtype(name, &object.getattr(intern!(py, "dtype"))?)?;
    let device = if object.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        Device::Cuda(object.call_method0(intern!(py, "get_device"))?.extract()?)
    } else if object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        Device::Cpu
    } else {
        let found = format!("one on {}", object.getattr("device")?);
        return Err(Failure::invalid(name, "a tensor on cpu or cuda", found));
    };
    let (address, shape, strides) = address_and_layout(object).map_err(|error| {
        if !error.is_instance_of::<PyException>(py) {
            return error.into();
        }
        let reason = error.value(py).to_string();
        let found = format!("one that is not ({})", reason.lines().next().unwrap_or_default());
        Failure::invalid(name, "a dense, strided tensor", found)
    })?;
    if may_lack_memory(address, &shape) {
        let offset: u64 = object.call_method0(intern!(py, "storage_offset"))?.extract()?;
        if address <= offset.saturating_mul(dtype.size() as u64) {
            let found = format!("a {} without any", object.get_type().name()?);
            return Err(Failure::invalid(name, "a tensor with memory", found));
        }
    }
    // SAFETY: as in `read_exchange`.
    unsafe { Tensor::from_raw_parts(address, dtype, device, &shape, &strides) }
        .map_err(|error| Failure::about(name, error))
}

fn address_and_layout(object: &Object<'_>) -> PyResult<(u64, Vec<usize>, Vec<usize>)> {
    let py = object.py();
    Ok((
        object.call_method0(intern!(py, "data_ptr"))?.extract()?,
        object.getattr(intern!(py, "shape"))?.extract()?,
        object.call_method0(intern!(py, "stride"))?.extract()?,
    ))
}

/// A tensor without memory (fake, freed or lazily zero) reports its storage offset as its address.
/// Real allocations usually lie far above any offset, which spares them the closer look.
fn may_lack_memory(address: u64, shape: &[usize]) -> bool {
    address < 1 << 40 && !shape.contains(&0)
}
