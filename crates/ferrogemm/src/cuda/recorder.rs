//! A device that only notes which kernels it is asked for.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::driver::{Driver, Function, Launch, RawStream};
use super::tensor_map::{TensorMap, TensorMapSpec};
use crate::jit::{Artifact, KernelSpec};
use crate::{DeviceSpec, Error, Gpu, Result, Stream};

/// Where all scratch memory claims to be.
const SCRATCH_ADDRESS: u64 = 1 << 40;

/// Any kernel, as text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RecordedKernel {
    name: String,
    source: String,
}

impl KernelSpec for RecordedKernel {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn source(&self) -> String {
        self.source.clone()
    }
}

/// Lists the kernels that operations need, by running the real operations without a GPU. It
/// compiles nothing and touches no memory, so tensors on `cuda:0` may have any address, and
/// buffers hold nothing.
#[derive(Default)]
pub struct Recorder {
    kernels: Mutex<BTreeSet<RecordedKernel>>,
    lacks_memory_pools: bool,
}

impl Recorder {
    /// For a GPU that has no stream-ordered memory.
    pub fn without_memory_pools() -> Self {
        Self { lacks_memory_pools: true, ..Self::default() }
    }

    /// A stream of such a GPU, whose work goes to this recorder.
    pub fn stream(self: &Arc<Self>, spec: DeviceSpec) -> Stream {
        Gpu::recording(spec, self.clone()).default_stream()
    }

    /// The distinct kernels so far, by name.
    pub fn kernels(&self) -> Vec<RecordedKernel> {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }

    pub(super) fn record(&self, kernel: &impl KernelSpec) -> Function {
        let kernel = RecordedKernel { name: kernel.name(), source: kernel.source() };
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner).insert(kernel);
        Function(0)
    }
}

impl Driver for Recorder {
    fn allocate(&self, bytes: usize) -> Result<u64> {
        static NEXT_ADDRESS: AtomicU64 = AtomicU64::new(2 * SCRATCH_ADDRESS);
        Ok(NEXT_ADDRESS.fetch_add((bytes as u64).next_multiple_of(256), Ordering::Relaxed))
    }

    unsafe fn free(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn has_memory_pools(&self) -> bool {
        !self.lacks_memory_pools
    }

    unsafe fn allocate_async(&self, _: usize, _: RawStream) -> Result<u64> {
        Ok(SCRATCH_ADDRESS)
    }

    unsafe fn free_async(&self, _: u64, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn copy_to_device(&self, _: u64, _: &[u8], _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn copy_to_host(&self, _: &mut [u8], _: u64, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream> {
        Ok(RawStream::default())
    }

    unsafe fn destroy_stream(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    unsafe fn synchronize(&self, _: RawStream) -> Result<()> {
        Ok(())
    }

    fn load(&self, _: &Artifact, _: u32) -> Result<Function> {
        Err(Error::Unsupported("a recorder has no machine code".into()))
    }

    fn encode_tensor_map(&self, _: &TensorMapSpec) -> Result<TensorMap> {
        Ok(TensorMap::default())
    }

    unsafe fn launch(&self, _: Function, _: &Launch, _: RawStream, _: &[u8]) -> Result<()> {
        Ok(())
    }
}
