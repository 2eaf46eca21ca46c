//! The GPU side of a [`Stream`](crate::Stream).

use std::fmt::Debug;
use std::sync::Arc;

use super::driver::{Function, Launch, RawStream};
use super::scratch::ScratchAllocator;
use crate::device::Resources;
use crate::jit::KernelField;
use crate::{Gpu, Result, Settings};

/// More than any kernel's parameter struct.
const PARAMETER_BYTES: usize = 1152;

#[derive(Clone, Debug)]
pub struct Queue {
    pub gpu: Gpu,
    pub raw: RawStream,
    pub allocator: Option<&'static dyn ScratchAllocator>,
    pub skips_launches: bool,
    /// Whatever keeps `raw` alive.
    _owner: Option<Arc<dyn Debug + Send + Sync>>,
}

#[derive(Debug)]
struct OwnedStream(Gpu, RawStream);

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: the stream came from `create_stream`, and its last queue is gone.
        if let Err(error) = unsafe { self.0.driver().destroy_stream(self.1) } {
            log::warn!("could not destroy a stream: {error}");
        }
    }
}

impl Queue {
    pub fn borrowed(gpu: Gpu, raw: RawStream) -> Self {
        Self { gpu, raw, allocator: None, skips_launches: false, _owner: None }
    }

    pub fn create(gpu: Gpu) -> Result<Self> {
        let raw = gpu.driver().create_stream()?;
        Ok(Self::owned(gpu.clone(), raw, Arc::new(OwnedStream(gpu, raw))))
    }

    pub fn owned(gpu: Gpu, raw: RawStream, owner: Arc<dyn Debug + Send + Sync>) -> Self {
        Self { _owner: Some(owner), ..Self::borrowed(gpu, raw) }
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
