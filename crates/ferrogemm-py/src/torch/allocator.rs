//! Memory from torch's caching allocator, which knows about streams and graph capture.

use std::sync::LazyLock;

use ferrogemm::{Device, Error, Gpu, RawStream, ScratchAllocator};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::Torch;
use crate::call::Object;

/// The functions that make a tensor with nothing in it.
pub struct Factories {
    empty: Py<PyAny>,
    /// Those of torch's compiled code, which skip its argument parser and its dispatcher, and so
    /// most of the time. Older releases lack them. The second is for the current device.
    on_cpu: Option<Py<PyAny>>,
    on_gpu: Option<Py<PyAny>>,
}

impl Factories {
    pub fn new(torch: &Object<'_>) -> PyResult<Self> {
        let direct = |name| {
            let guards = torch.getattr("_C")?.getattr("_dynamo")?.getattr("guards")?;
            guards.getattr(name).map(Bound::unbind)
        };
        Ok(Self {
            empty: torch.getattr("empty")?.unbind(),
            on_cpu: direct("_empty_strided_cpu").ok(),
            on_gpu: direct("_empty_strided_cuda").ok(),
        })
    }

    pub fn row_major<'py>(
        &self,
        torch: &Torch,
        shape: &[usize],
        dtype: &Object<'py>,
        device: Device,
    ) -> PyResult<Object<'py>> {
        let (py, sizes) = (dtype.py(), PyTuple::new(dtype.py(), shape)?);
        let direct = match device {
            Device::Cuda(ordinal) if is_current(py, torch, ordinal)? => self.on_gpu.as_ref(),
            Device::Cpu => self.on_cpu.as_ref(),
            _ => None,
        };
        let count = |sizes: &[usize]| {
            sizes.iter().try_fold(1_i64, |count, &size| count.checked_mul(size.max(1) as i64))
        };
        if let Some(direct) = direct.filter(|_| count(shape).is_some()) {
            let strides = PyTuple::new(py, (0..shape.len()).map(|axis| count(&shape[axis + 1..])))?;
            return direct.bind(py).call1((sizes, strides, dtype));
        }
        let options = PyDict::new(py);
        options.set_item(intern!(py, "dtype"), dtype)?;
        match device {
            // A bare ordinal saves parsing a name, and means the accelerator.
            Device::Cuda(ordinal) => options.set_item(intern!(py, "device"), ordinal)?,
            _ => options.set_item(intern!(py, "device"), intern!(py, "cpu"))?,
        }
        self.empty.bind(py).call((sizes,), Some(&options))
    }
}

fn is_current(py: Python<'_>, torch: &Torch, ordinal: u32) -> PyResult<bool> {
    static HAS_ONE_GPU: LazyLock<bool> = LazyLock::new(|| Gpu::count() == 1);
    let current = || torch.internals.bind(py).call_method0(intern!(py, "_cuda_getDevice"));
    Ok(*HAS_ONE_GPU || current()?.extract::<u32>()? == ordinal)
}

#[derive(Debug)]
pub struct TorchAllocator;

// SAFETY: torch aligns blocks to at least 256 bytes, and hands a freed block only to later work
// on the stream that it was allocated for.
unsafe impl ScratchAllocator for TorchAllocator {
    fn allocate(&self, bytes: usize, device: Device, stream: RawStream) -> ferrogemm::Result<u64> {
        let Device::Cuda(ordinal) = device else {
            return Err(Error::Unsupported(format!("torch has no scratch memory on {device}")));
        };
        Python::attach(|py| {
            allocate(py, bytes, ordinal, stream).map_err(|error| {
                if error.get_type(py).name().is_ok_and(|class| class == "OutOfMemoryError") {
                    Error::OutOfMemory { bytes }
                } else {
                    Error::Unavailable(format!("torch could not allocate scratch memory: {error}"))
                }
            })
        })
    }

    fn release(&self, address: u64) {
        Python::attach(|py| {
            if let Err(error) = release(py, address) {
                error.write_unraisable(py, None);
            }
        });
    }
}

fn allocate(py: Python<'_>, bytes: usize, ordinal: u32, stream: RawStream) -> PyResult<u64> {
    let torch = Torch::get(py)?;
    // The public function spends microseconds on selecting a device that is usually current.
    let address = if is_current(py, torch, ordinal)? {
        let method = intern!(py, "_cuda_cudaCachingAllocator_raw_alloc");
        torch.internals.bind(py).call_method1(method, (bytes, stream.0))
    } else {
        py.import("torch.cuda")?.call_method1("caching_allocator_alloc", (bytes, ordinal, stream.0))
    };
    address?.extract()
}

fn release(py: Python<'_>, address: u64) -> PyResult<()> {
    let method = intern!(py, "_cuda_cudaCachingAllocator_raw_delete");
    Torch::get(py)?.internals.call_method1(py, method, (address,)).map(drop)
}
