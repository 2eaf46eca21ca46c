//! Enqueues the kernels of a mixture-of-experts layer.

use super::chain;
use super::kernel::{self, MAX_SLOTS_SORTED_IN_GATHER};
use super::layer::Layer;
use super::sequence::Sequence;
use super::steps::MoeStep;
use super::workspace::{Chain, Workspace};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::{Result, Settings};

/// # Safety
/// The layer must describe memory of the queue's device.
pub(crate) unsafe fn run(queue: &Queue, settings: Settings, layer: &Layer) -> Result<()> {
    let results_are_zero = layer.intermediate == 0 && layer.down.bias.is_none() && !layer.is_dense;
    let without_slots;
    let (layer, (chain, settings)) = if layer.top_k == 0 || layer.experts == 0 || results_are_zero {
        without_slots = Layer { top_k: 0, ..*layer };
        (&without_slots, (Chain::Unfused, settings))
    } else {
        (layer, chain::choose(layer, &queue.resources(&settings)?, settings)?)
    };
    // Otherwise the last step is the only one, and writes zeros.
    let has_rows = layer.top_k > 0 || layer.shared.is_some();
    let bytes = Workspace::at(0, layer, chain).1;
    let scratch = has_rows.then(|| Scratch::new(queue, bytes)).transpose()?;
    let (workspace, _) = &Workspace::at(scratch.as_ref().map_or(0, Scratch::address), layer, chain);
    // SAFETY: the caller vouches for the layer, and scratch is released in stream order.
    unsafe { Sequence { queue: Some(queue), settings, layer, workspace }.run() }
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
