//! Enqueues the kernels of a mixture-of-experts layer.

use super::Layer;
use super::kernel::{self, MAX_SLOTS_SORTED_IN_GATHER};
use super::steps::MoeStep;
use super::workspace::Workspace;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::device::{KernelPath, Resources};
use crate::format::SCALE_BLOCK;
use crate::op::Job;
use crate::{Error, Result, Settings};

/// The cost of one more kernel in the chain, apart from its traffic.
const ACTIVATION_START_US: f32 = 2.5;

/// A layer's plans are `fused` and `unfused`, perhaps followed by `_` and its products' plan. Returns
/// whether fusing is forced, and the settings for the products.
fn split_forced(settings: Settings) -> (Option<bool>, Settings) {
    let parts = |(choice, fuses)| Some((fuses, settings.forced?.strip_prefix(choice)?));
    match [("fused", true), ("unfused", false)].into_iter().find_map(parts) {
        Some((fuses, rest)) => {
            (Some(fuses), Settings { forced: rest.strip_prefix('_'), ..settings })
        }
        None => (None, settings),
    }
}

/// Whether the first product should activate. That takes wide tiles, which waste the GPU when
/// experts have few rows or the tiles are too few.
fn fuses_activation(
    layer: &Layer,
    forced: Option<bool>,
    resources: &Resources,
    settings: Settings,
) -> Result<bool> {
    let has_whole_blocks = layer.gate_up.scales.is_some_and(|scales| scales.rows_per_scale() > 1);
    match (forced, has_whole_blocks && layer.intermediate.is_multiple_of(SCALE_BLOCK)) {
        (Some(true), false) => {
            Err(Error::invalid("gate_up", "whole 128x128 blocks, to fuse", "other scales"))
        }
        _ if resources.path == KernelPath::Portable => Ok(false),
        (Some(true), true) => Ok(true),
        (Some(false), _) | (None, false) => Ok(false),
        // The estimates depend on the number of tokens.
        (None, true) if settings.batch_invariant => Ok(false),
        (None, true) => {
            let estimate = |is_fused| {
                let job = Workspace::at(0, layer, is_fused).0.gate_up_job(layer, is_fused);
                job.plan(resources, settings).map_or(f32::INFINITY, |plan| plan.microseconds())
            };
            // FP32 gates and ups go out and come back, and FP8 activations go out.
            let bytes = 17.0 * layer.expected_rows as f32 * layer.intermediate as f32;
            let pass = ACTIVATION_START_US + bytes / (1000.0 * resources.memory_gb_per_s as f32);
            Ok(estimate(true) < estimate(false) + pass)
        }
    }
}

/// # Safety
/// The layer must describe memory of the queue's device.
pub(crate) unsafe fn run(queue: &Queue, settings: Settings, layer: &Layer) -> Result<()> {
    if layer.top_k == 0 || layer.experts == 0 || layer.intermediate == 0 {
        let layer = &Layer { top_k: 0, ..*layer };
        let (nothing, _) = Workspace::at(0, layer, true);
        // SAFETY: without slots, this step writes zeros and reads no workspace.
        return unsafe { step(queue, settings, layer, &nothing, MoeStep::Combine) };
    }
    let resources = queue.resources(&settings)?;
    let (forced, settings) = split_forced(settings);
    let is_fused = fuses_activation(layer, forced, &resources, settings)?;
    let scratch = Scratch::new(queue, Workspace::at(0, layer, is_fused).1)?;
    let (workspace, _) = Workspace::at(scratch.address(), layer, is_fused);

    // SAFETY: the caller vouches for the layer, and scratch is released in stream order.
    unsafe {
        step(queue, settings, layer, &workspace, MoeStep::SortAndGather)?;
        workspace.gate_up_job(layer, is_fused).run(Some(queue), settings)?;
        if !is_fused {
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
