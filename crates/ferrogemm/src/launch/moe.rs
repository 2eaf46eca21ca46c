//! Enqueues the kernels of a mixture-of-experts layer.

use super::gemm::Prepared;
use super::{cast, grouped};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::ops::grouped::Groups;
use crate::ops::moe::Layer;
use crate::ops::moe::steps::MoeStep;
use crate::ops::moe::workspace::Workspace;
use crate::plan::gemm::problem::{Problem, Resources};
use crate::plan::moe::{self as plan, MAX_SLOTS_SORTED_IN_GATHER};
use crate::plan::path::KernelPath;
use crate::{Result, Settings};

/// The first product, with FP32 output.
pub(crate) fn gate_up_problem(layer: &Layer, path: KernelPath) -> Problem {
    let (layout, _) = Workspace::at(0, layer, false);
    grouped::problem(&layout.gate_up_product(layer, false), &layout.groups(layer), path)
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
    let resources = Resources::new(queue.gpu.spec(), &settings)?;
    let plain = gate_up_problem(layer, resources.path);
    let is_fused = plan::fuses_activation(layer, &plain, &resources, settings)?;
    let scratch = Scratch::new(queue, Workspace::at(0, layer, is_fused).1)?;
    let (workspace, _) = Workspace::at(scratch.address(), layer, is_fused);
    let (gate_up, groups) = (workspace.gate_up_product(layer, is_fused), workspace.groups(layer));

    // SAFETY: the caller vouches for the layer, and scratch is released in stream order.
    unsafe {
        step(queue, settings, layer, &workspace, MoeStep::SortAndGather)?;
        if is_fused {
            let mut prepared = Prepared::new(queue, settings, &gate_up, &plan::gated(&plain))?;
            prepared.parameters.groups = grouped::view(&gate_up, &groups);
            prepared.parameters.gating = layer.gating;
            prepared.parameters.out_scales = workspace.activated.scales.into();
            prepared.launch()?;
        } else {
            grouped::grouped_gemm(queue, settings, &gate_up, &groups)?;
            step(queue, settings, layer, &workspace, MoeStep::Activate)?;
        }
        // The kernels since the sort have all waited for it before they let the next one start.
        let groups = Groups { is_settled: true, ..groups };
        grouped::grouped_gemm(queue, settings, &workspace.down_product(layer), &groups)?;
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
        let plan = plan::step(layer, workspace, step, queue.gpu.spec().sm_count, settings);
        // SAFETY: passed on from the caller. The kernels check each row that they look up.
        unsafe { cast::run(queue, &plan) }
    };
    match step {
        _ if layer.tokens == 0 || (layer.top_k == 0 && step != MoeStep::Combine) => Ok(()),
        MoeStep::SortAndGather if layer.slots() > MAX_SLOTS_SORTED_IN_GATHER => {
            launch(MoeStep::Sort).and_then(|()| launch(MoeStep::Gather))
        }
        _ => launch(step),
    }
}
