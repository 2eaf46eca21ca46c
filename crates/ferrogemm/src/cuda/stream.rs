//! Where work goes.

use std::sync::Arc;

use super::driver::RawStream;
use super::graph::Capture;
use super::queue::Queue;
use super::scratch::ScratchAllocator;
use crate::{Device, Gpu, Result, Settings};

/// An ordered queue of work on one device.
///
/// On a GPU an operation only enqueues its kernels and returns. On the CPU it runs at once.
#[derive(Clone, Debug)]
pub struct Stream {
    queue: Option<Queue>,
    settings: Settings,
    capture: Option<Arc<Capture>>,
}

impl Stream {
    /// Runs operations on the host, on all cores.
    pub fn cpu() -> Self {
        Self { queue: None, settings: Settings::default(), capture: None }
    }

    /// Enqueues on a `CUstream` that something else owns. Zero is the default stream.
    ///
    /// # Safety
    /// `handle` must be a stream of `gpu`'s primary context, or of a green context within it, that
    /// outlives the result and its clones.
    pub unsafe fn from_raw(gpu: &Gpu, handle: usize) -> Self {
        Self::on(Queue::borrowed(gpu.clone(), RawStream(handle)))
    }

    pub(crate) fn on(queue: Queue) -> Self {
        Self { queue: Some(queue), settings: Settings::default(), capture: None }
    }

    /// A stream with these settings whose work goes to a capture.
    pub(super) fn capturing(&self, queue: Option<Queue>, capture: Arc<Capture>) -> Self {
        Self { queue, settings: self.settings, capture: Some(capture) }
    }

    pub(super) fn capture_in_progress(&self) -> Option<&Capture> {
        self.capture.as_deref()
    }

    /// The same stream under other settings.
    #[must_use]
    pub fn with_settings(mut self, settings: Settings) -> Self {
        if let Some(queue) = &mut self.queue {
            queue.skips_launches = settings.compile_only;
        }
        Self { settings, ..self }
    }

    /// The same stream, which takes its operations' scratch memory from `allocator` instead of the
    /// driver's pools. A CPU stream ignores it.
    #[must_use]
    pub fn with_allocator(mut self, allocator: &'static dyn ScratchAllocator) -> Self {
        if let Some(queue) = &mut self.queue {
            queue.allocator = Some(allocator);
        }
        self
    }

    /// The current settings.
    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// The device that every tensor of an operation must be on.
    pub fn device(&self) -> Device {
        self.queue.as_ref().map_or(Device::Cpu, |queue| queue.gpu.device())
    }

    /// Waits until everything enqueued so far has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_capture("synchronize")?;
        self.queue.as_ref().map_or(Ok(()), Queue::synchronize)
    }

    /// The GPU side, or `None` on the CPU.
    pub(crate) fn queue(&self) -> Option<&Queue> {
        self.queue.as_ref()
    }
}
