//! Enqueues the kernels of a mixture-of-experts layer.

use super::kernel::{self, MAX_SLOTS_SORTED_IN_GATHER};
use super::steps::MoeStep;
use super::workspace::{Chain, Workspace};
use super::{Layer, chain};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::op::Job;
use crate::{Result, Settings};

/// # Safety
/// The layer must describe memory of the queue's device.
pub(crate) unsafe fn run(queue: &Queue, settings: Settings, layer: &Layer) -> Result<()> {
    if layer.top_k == 0 || layer.experts == 0 || layer.intermediate == 0 {
        let layer = &Layer { top_k: 0, ..*layer };
        let (nothing, _) = Workspace::at(0, layer, Chain::Fused);
        // SAFETY: without slots, this step writes zeros and reads no workspace.
        return unsafe { step(queue, settings, layer, &nothing, MoeStep::Combine) };
    }
    let (chain, settings) = chain::choose(layer, &queue.resources(&settings)?, settings)?;
    let scratch = Scratch::new(queue, Workspace::at(0, layer, chain).1)?;
    let (workspace, _) = Workspace::at(scratch.address(), layer, chain);

    // SAFETY: the caller vouches for the layer, and scratch is released in stream order.
    unsafe {
        if chain != Chain::Short {
            step(queue, settings, layer, &workspace, MoeStep::SortAndGather)?;
        }
        workspace.gate_up_job(layer).run(Some(queue), settings)?;
        if chain == Chain::Unfused {
            step(queue, settings, layer, &workspace, MoeStep::Activate)?;
        }
        workspace.down_job(layer).run(Some(queue), settings)?;
        step(queue, settings, layer, &workspace, MoeStep::Combine)
    }
}

/// # Safety
/// The layer and the workspace must describe memory of the queue's device.
pub(crate) unsafe fn step(
    queue: &Queue,
    settings: Settings,
    layer: &Layer,
    workspace: &Workspace,
    step: MoeStep,
) -> Result<()> {
    let launch = |step| {
        let plan = kernel::step(layer, workspace, step, queue.gpu.spec().sm_count, settings);
        // SAFETY: passed on from the caller. The kernels check each row that they look up.
        unsafe { plan.enqueue(queue) }
    };
    match step {
        _ if layer.tokens == 0 || (layer.top_k == 0 && step != MoeStep::Combine) => Ok(()),
        MoeStep::SortAndGather if layer.slots() > MAX_SLOTS_SORTED_IN_GATHER => {
            launch(MoeStep::Sort).and_then(|()| launch(MoeStep::Gather))
        }
        _ => launch(step),
    }
}
