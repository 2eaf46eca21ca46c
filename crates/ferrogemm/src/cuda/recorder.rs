//! A device that only notes which kernels it is asked for.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHasher;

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
    /// As they were asked for. Each one's function is its index.
    kernels: Mutex<Vec<RecordedKernel>>,
    /// A digest of their sequence, since a list would make a warm call allocate.
    launches: Mutex<FxHasher>,
    lacks_memory_pools: bool,
}

impl Recorder {
    /// For a GPU that has no stream-ordered memory.
    pub fn without_memory_pools() -> Self {
        Self { lacks_memory_pools: true, ..Self::default() }
    }

    /// A stream of such a GPU, whose work goes to this recorder.
    pub fn stream(self: &Arc<Self>, spec: DeviceSpec) -> Stream {
        self.gpu(spec).default_stream()
    }

    pub(crate) fn gpu(self: &Arc<Self>, spec: DeviceSpec) -> Gpu {
        Gpu::recording(spec, self.clone())
    }

    /// The distinct kernels so far, by name.
    pub fn kernels(&self) -> Vec<RecordedKernel> {
        BTreeSet::from_iter(self.kernels_in_order()).into_iter().collect()
    }

    pub(crate) fn kernels_in_order(&self) -> Vec<RecordedKernel> {
        self.kernels.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// A digest of those since the last time.
    pub(crate) fn take_launches(&self) -> u64 {
        mem::take(&mut *self.launches.lock().unwrap_or_else(PoisonError::into_inner)).finish()
    }

    pub(super) fn record(&self, kernel: &impl KernelSpec) -> Function {
        let kernel = RecordedKernel { name: kernel.name(), source: kernel.source() };
        let mut kernels = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        kernels.push(kernel);
        Function(kernels.len() - 1)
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

    unsafe fn launch(&self, function: Function, _: &Launch, _: RawStream, _: &[u8]) -> Result<()> {
        // A zero would leave a new digest as it is.
        self.launches.lock().unwrap_or_else(PoisonError::into_inner).write_usize(function.0 + 1);
        Ok(())
    }
}
