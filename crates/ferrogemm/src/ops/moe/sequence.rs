//! The order of a layer's steps and products, on any device.

use super::layer::Layer;
use super::steps::MoeStep;
use super::workspace::{Chain, Workspace};
use super::{cpu, gpu};
use crate::cuda::queue::Queue;
use crate::op::Job;
use crate::{Result, Settings};

/// A layer with its buffers, on the queue's GPU or without one on the host.
///
/// Its methods are unsafe unless both describe memory of that device, and nothing else uses the
/// output or the buffers.
pub(super) struct Sequence<'a> {
    pub queue: Option<&'a Queue>,
    pub settings: Settings,
    pub layer: &'a Layer,
    pub workspace: &'a Workspace,
}

impl Sequence<'_> {
    pub unsafe fn run(&self) -> Result<()> {
        // SAFETY: passed on from the caller. Each step reads only rows that an earlier one wrote.
        unsafe {
            self.run_experts()?;
            // It comes second, since its results may lie where the others' gates and ups were.
            if let Some(shared) = &self.layer.shared {
                let layer = &self.layer.of_shared(shared);
                let workspace = &self.workspace.of_shared(layer);
                let settings = Settings { forced: None, ..self.settings };
                Sequence { queue: self.queue, settings, layer, workspace }.run_experts()?;
            }
            if self.layer.is_dense { Ok(()) } else { self.step(MoeStep::Combine) }
        }
    }

    unsafe fn run_experts(&self) -> Result<()> {
        let &Self { queue, settings, layer, workspace } = self;
        // SAFETY: passed on from the caller.
        unsafe {
            match workspace.chain {
                _ if layer.reads_tokens_in_place() => {}
                _ if layer.is_dense => self.step(MoeStep::Gather)?,
                Chain::Short => {}
                _ => self.step(MoeStep::SortAndGather)?,
            }
            workspace.gate_up_job(layer).run(queue, settings)?;
            if workspace.chain == Chain::Unfused {
                match workspace.dense_activation(layer) {
                    Some(job) => job.run(queue, settings)?,
                    None => self.step(MoeStep::Activate)?,
                }
            }
            workspace.down_job(layer).run(queue, settings)
        }
    }

    pub unsafe fn step(&self, step: MoeStep) -> Result<()> {
        let &Self { queue, settings, layer, workspace } = self;
        // SAFETY: passed on from the caller.
        unsafe {
            match queue {
                Some(queue) => gpu::step(queue, settings, layer, workspace, step)?,
                None => cpu::step(layer, workspace, step),
            }
        }
        Ok(())
    }
}
