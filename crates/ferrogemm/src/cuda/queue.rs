//! The GPU side of a [`Stream`](crate::Stream).

use std::ptr;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::driver::{Function, Launch, RawStream};
use super::scratch::{GraphScratch, ScratchAllocator};
use crate::device::Resources;
use crate::jit::KernelField;
use crate::{Error, Gpu, Result, Settings};

/// More than any kernel's parameter struct.
const PARAMETER_BYTES: usize = 1152;

#[derive(Clone, Debug)]
pub struct Queue {
    pub gpu: Gpu,
    pub raw: RawStream,
    pub allocator: Option<&'static dyn ScratchAllocator>,
    pub skips_launches: bool,
    /// Where scratch memory comes from during a capture.
    pub(super) graph_scratch: Option<Arc<GraphScratch>>,
    keeper: Keeper,
}

/// Whatever keeps a stream alive.
#[derive(Clone, Debug)]
enum Keeper {
    Caller,
    Library(Arc<OwnedStream>),
    #[cfg(feature = "cudarc")]
    Cudarc {
        _stream: Arc<cudarc::driver::CudaStream>,
    },
}

#[derive(Debug)]
pub(super) struct OwnedStream {
    gpu: Gpu,
    pub raw: RawStream,
    /// That of the graphs which replay on it, while there are any.
    graph_scratch: Mutex<Weak<GraphScratch>>,
}

impl OwnedStream {
    pub fn new(gpu: Gpu) -> Result<Self> {
        Ok(Self { raw: gpu.driver().create_stream()?, gpu, graph_scratch: Mutex::default() })
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream came from `create_stream`, and its last user is gone.
        if let Err(error) = unsafe { self.gpu.driver().destroy_stream(self.raw) } {
            log::warn!("could not destroy a stream: {error}");
        }
    }
}

impl Queue {
    pub fn borrowed(gpu: Gpu, raw: RawStream) -> Self {
        let (allocator, graph_scratch) = (None, None);
        Self { gpu, raw, allocator, skips_launches: false, graph_scratch, keeper: Keeper::Caller }
    }

    pub fn create(gpu: Gpu) -> Result<Self> {
        let stream = OwnedStream::new(gpu.clone())?;
        let queue = Self::borrowed(gpu, stream.raw);
        Ok(Self { keeper: Keeper::Library(Arc::new(stream)), ..queue })
    }

    #[cfg(feature = "cudarc")]
    pub(super) fn of_cudarc(gpu: Gpu, stream: &Arc<cudarc::driver::CudaStream>) -> Self {
        let queue = Self::borrowed(gpu, RawStream(stream.cu_stream() as usize));
        Self { keeper: Keeper::Cudarc { _stream: stream.clone() }, ..queue }
    }

    /// The stream, if the library made it. Only then can nothing else destroy or capture it.
    pub(super) fn own(&self) -> Option<&Arc<OwnedStream>> {
        if let Keeper::Library(stream) = &self.keeper { Some(stream) } else { None }
    }

    /// A new stream that captures work for this one.
    pub(super) fn begin_capture(&self) -> Result<Self> {
        let driver = self.gpu.driver();
        // SAFETY: a queue's stream is live.
        if unsafe { driver.partition(self.raw) }?.is_some() {
            return Err(Error::Unsupported("a green context's stream cannot capture".into()));
        }
        let Self { raw, keeper, .. } = Self::create(self.gpu.clone())?;
        // SAFETY: the keeper keeps it alive.
        unsafe { driver.begin_capture(raw)? };
        Ok(Self { raw, keeper, graph_scratch: Some(self.scratch_of_graphs()), ..self.clone() })
    }

    /// One stream's graphs never run at once, so they share it if they have the same allocator.
    fn scratch_of_graphs(&self) -> Arc<GraphScratch> {
        let fresh = || Arc::new(GraphScratch::new(self.clone()));
        let Some(stream) = self.own() else { return fresh() };
        let mut latest = stream.graph_scratch.lock().unwrap_or_else(PoisonError::into_inner);
        let allocator = |queue: &Self| queue.allocator.map(ptr::from_ref);
        let shared = latest.upgrade().filter(|it| allocator(&it.queue) == allocator(self));
        let scratch = shared.unwrap_or_else(fresh);
        *latest = Arc::downgrade(&scratch);
        scratch
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: a queue's stream is live.
        unsafe { self.gpu.driver().synchronize(self.raw) }
    }

    /// What a call on this stream may plan with.
    pub(crate) fn resources(&self, settings: &Settings) -> Result<Resources> {
        // SAFETY: a queue's stream is live.
        let partition = unsafe { self.gpu.driver().partition(self.raw) }?;
        let has_scratch = self.allocator.is_some() || self.gpu.driver().has_memory_pools();
        Ok(Resources { has_scratch, ..Resources::within(partition, self.gpu.spec(), settings)? })
    }

    /// The largest cluster that would fit, if the launch's own does not.
    pub(crate) fn lower_cluster_limit(
        &self,
        function: Function,
        launch: &Launch,
    ) -> Result<Option<u32>> {
        if launch.cluster <= 1 {
            return Ok(None);
        }
        // SAFETY: a queue's stream is live.
        let largest = unsafe { self.gpu.driver().largest_cluster(function, launch, self.raw) }?;
        Ok((largest < launch.cluster).then_some(largest.max(1)))
    }

    /// # Safety
    /// `parameters` must be the function's parameter struct, and describe only memory that
    /// stays allocated until the kernel ends.
    pub unsafe fn launch<P: KernelField>(
        &self,
        function: Function,
        launch: &Launch,
        parameters: &P,
    ) -> Result<()> {
        const { assert!(size_of::<P>() <= PARAMETER_BYTES) };
        if self.skips_launches {
            return Ok(());
        }
        let mut bytes = [0; PARAMETER_BYTES];
        let bytes = &mut bytes[..size_of::<P>()];
        parameters.write(bytes);
        let dependent = launch.dependent && self.gpu.spec().capability >= (9, 0);
        let launch = &Launch { dependent, ..*launch };
        // SAFETY: passed on from the caller.
        unsafe { self.gpu.driver().launch(function, launch, self.raw, bytes) }
    }
}
