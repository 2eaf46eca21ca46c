//! Where work goes, and the settings that it runs under.

use crate::cuda::driver::RawStream;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::ScratchAllocator;
use crate::plan::gemm::tiling::Tiling;
use crate::plan::mixed::tiling::MixedTiling;
use crate::{Device, Gpu, Result};

/// Choices that apply to every operation on a [`Stream`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Settings {
    /// The most multiprocessors that a GEMM may occupy, leaving the rest to other streams.
    pub sm_limit: Option<u32>,
    /// Whether a kernel may start up while the one before it finishes (programmatic dependent
    /// launch). It never reads or writes data early. On by default; cards before Hopper ignore it.
    pub dependent_launch: bool,
    /// Makes the bits of an output row independent of the other rows, of their number and of
    /// `sm_limit`, by fixing the order of every sum. Small products get slower. Off by default;
    /// the same call gives the same bits either way.
    pub batch_invariant: bool,
    /// Checks arguments, and compiles and loads kernels, but launches none, so outputs stay as they
    /// are. The CPU has nothing to compile and computes as usual. Off by default.
    pub compile_only: bool,
    /// Takes the kernels that run on every card from Ampere on, even where there are tuned ones.
    /// Off by default. `FERROGEMM_PORTABLE=1` does the same for the whole process.
    pub portable: bool,
    /// Overrides the planner, for tests and tuning.
    #[doc(hidden)]
    pub tiling: Option<Tiling>,
    /// The same for the kernel that decodes MX and NVFP4 operands.
    #[doc(hidden)]
    pub mixed_tiling: Option<MixedTiling>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sm_limit: None,
            dependent_launch: true,
            batch_invariant: false,
            compile_only: false,
            portable: false,
            tiling: None,
            mixed_tiling: None,
        }
    }
}

/// An ordered queue of work on one device.
///
/// On a GPU an operation only enqueues its kernels and returns. On the CPU it runs at once.
#[derive(Clone, Debug)]
pub struct Stream {
    queue: Option<Queue>,
    settings: Settings,
}

impl Stream {
    /// Runs operations on the host, on all cores.
    pub fn cpu() -> Self {
        Self { queue: None, settings: Settings::default() }
    }

    /// Enqueues on a `CUstream` that something else owns. Zero is the default stream.
    ///
    /// # Safety
    /// `handle` must be a stream of `gpu`'s primary context that outlives the result and its clones.
    pub unsafe fn from_raw(gpu: &Gpu, handle: usize) -> Self {
        Self::on(Queue::borrowed(gpu.clone(), RawStream(handle)))
    }

    pub(crate) fn on(queue: Queue) -> Self {
        Self { queue: Some(queue), settings: Settings::default() }
    }

    /// The same stream under other settings.
    #[must_use]
    pub fn with_settings(mut self, settings: Settings) -> Self {
        if let Some(queue) = &mut self.queue {
            queue.skips_launches = settings.compile_only;
        }
        Self { settings, ..self }
    }

    /// Takes temporary device memory from a framework's allocator instead of the driver's pool.
    #[doc(hidden)]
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
        self.queue.as_ref().map_or(Ok(()), Queue::synchronize)
    }

    /// The GPU side, or `None` on the CPU.
    pub(crate) fn queue(&self) -> Option<&Queue> {
        self.queue.as_ref()
    }
}
