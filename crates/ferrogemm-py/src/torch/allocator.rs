//! Scratch memory from torch's caching allocator, which knows about streams and graph capture.

use ferrogemm::internals::{RawStream, ScratchAllocator};
use ferrogemm::{Device, Error};
use pyo3::intern;
use pyo3::prelude::*;

use super::Torch;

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
    let internals = Torch::get(py)?.internals.bind(py);
    // The public function spends microseconds on selecting a device that is usually current.
    let current: u32 = internals.call_method0(intern!(py, "_cuda_getDevice"))?.extract()?;
    let address = if current == ordinal {
        internals
            .call_method1(intern!(py, "_cuda_cudaCachingAllocator_raw_alloc"), (bytes, stream.0))
    } else {
        py.import("torch.cuda")?.call_method1("caching_allocator_alloc", (bytes, ordinal, stream.0))
    };
    address?.extract()
}

fn release(py: Python<'_>, address: u64) -> PyResult<()> {
    let method = intern!(py, "_cuda_cudaCachingAllocator_raw_delete");
    Torch::get(py)?.internals.call_method1(py, method, (address,)).map(drop)
}
