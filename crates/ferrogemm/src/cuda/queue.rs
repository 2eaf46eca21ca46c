//! The GPU side of a [`Stream`](crate::Stream).

use super::driver::{Function, Launch, RawStream};
use super::scratch::ScratchAllocator;
use crate::jit::KernelField;
use crate::{Gpu, Result};

/// More than any kernel's parameter struct.
const PARAMETER_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Queue {
    pub gpu: Gpu,
    pub raw: RawStream,
    pub allocator: Option<&'static dyn ScratchAllocator>,
}

impl Queue {
    pub fn borrowed(gpu: Gpu, raw: RawStream) -> Self {
        Self { gpu, raw, allocator: None }
    }

    pub fn synchronize(&self) -> Result<()> {
        self.gpu.driver().synchronize(self.raw)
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
        let mut bytes = [0; PARAMETER_BYTES];
        let bytes = &mut bytes[..size_of::<P>()];
        parameters.write(bytes);
        // SAFETY: passed on from the caller.
        unsafe { self.gpu.driver().launch(function, launch, self.raw, bytes) }
    }
}
