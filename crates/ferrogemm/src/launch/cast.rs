//! Launches the kernels that convert or copy matrices.

use crate::Result;
use crate::cuda::queue::Queue;
use crate::jit::{KernelField, KernelSpec};
use crate::plan::cast::CastPlan;

/// # Safety
/// The plan must describe memory of the queue's device that stays allocated until the kernel ends.
pub(crate) unsafe fn run<K: KernelSpec, P: KernelField>(
    queue: &Queue,
    plan: &CastPlan<K, P>,
) -> Result<()> {
    let function = queue.gpu.function(&plan.kernel)?;
    // SAFETY: a plan pairs a kernel with its own parameters, and the caller vouches for the memory.
    unsafe { queue.launch(function, &plan.launch, &plan.parameters) }
}
