//! Enqueues a product's plan. Every choice has been made by then.

mod k_groups;
mod mixed_input;
mod tiled;

use super::job::{GemmJob, Grouping, RowForm};
use super::plan::{MainKernel, Plan};
use super::planner::PathKernel;
use super::pre_pass::label_runs;
use super::sm90;
use super::tiled::parameters::{Parameters, RowGroupsView};
use crate::cuda::driver::{Function, Launch};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratches;
use crate::kernel::narrow::narrow;
use crate::{Result, Settings};

/// Quantized activations, three copies for each operand, the groups' entries and list or table, and
/// what blocks share.
const MOST_ALLOCATIONS: usize = 10;

/// # Safety
/// The job must describe memory of the queue's device that outlasts the work.
pub(super) unsafe fn run(job: &GemmJob, queue: &Queue, settings: Settings) -> Result<()> {
    let (plan, function, launch) = plan_that_fits(job, queue, settings)?;
    let fed = plan.main.feed().map(|_| job.with_a_fed(&plan.resources)).transpose()?.flatten();
    let (mut job, mut scratch) = (fed.unwrap_or(*job), Scratches::<MOST_ALLOCATIONS>::new(queue));
    let scans_labels = plan.main.scans_labels();
    let mut allocate = |bytes| scratch.allocate(bytes);
    // SAFETY: passed on from the caller. Scratch is released in stream order, and kernels clamp
    // what they read of groups.
    unsafe {
        if let Some((entries, len)) = job.group_entries().filter(|_| !scans_labels) {
            narrow(queue, settings, entries, [1, len], &mut allocate)?;
        }
        plan.pre_passes.enqueue(queue, settings, &mut job, &mut allocate)?;
        let row_groups = match &job.grouping {
            Grouping::Rows(groups) if groups.form == RowForm::Labels && !scans_labels => {
                label_runs::enqueue(
                    queue,
                    settings,
                    RowGroupsView::new(&job.product, groups),
                    &mut allocate,
                )?
            }
            Grouping::Rows(groups) => RowGroupsView::new(&job.product, groups),
            Grouping::None | Grouping::K(_) => RowGroupsView::default(),
        };
        match &plan.main {
            MainKernel::MixedInput(plan) => {
                let parameters = mixed_input::parameters(&job.product, plan, row_groups);
                queue.launch(function, &launch, &parameters)
            }
            MainKernel::Tiled(problem, plan) => {
                let mut parameters = Parameters::default();
                match &job.grouping {
                    Grouping::K(split) => k_groups::enqueue_table(
                        queue,
                        settings,
                        (&job.product, split),
                        (problem, plan),
                        &mut parameters,
                        &mut allocate,
                    )?,
                    _ => tiled::bind(queue, &job.product, problem, plan, &mut parameters)?,
                }
                parameters.groups = row_groups;
                if let Some(gated) = &job.gated {
                    (parameters.gating, parameters.out_scales) =
                        (gated.gating, gated.scales.into());
                }
                if let Some(tokens) = &job.tokens {
                    parameters.set_tokens(tokens);
                }
                if let PathKernel::Hopper(kernel) = &plan.kernel
                    && (kernel.draws_tickets || plan.tiling.splits_tail)
                {
                    sm90::set_turns(problem, &plan.tiling, plan.blocks, &mut parameters, allocate)?;
                }
                queue.launch(function, &launch, &parameters)
            }
        }
    }
}

/// The driver tells how large a cluster may be only of a loaded kernel, so a share of a GPU may
/// take a second plan.
fn plan_that_fits(
    job: &GemmJob,
    queue: &Queue,
    settings: Settings,
) -> Result<(Plan, Function, Launch)> {
    let mut resources = queue.resources(&settings)?;
    loop {
        let plan = job.plan(&resources, settings)?;
        let function = queue.gpu.function(&plan.kernel())?;
        let launch = match &plan.main {
            MainKernel::MixedInput(plan) => mixed_input::launch(plan, settings),
            MainKernel::Tiled(_, plan) => tiled::launch(plan, settings),
        };
        match queue.lower_cluster_limit(function, &launch)? {
            Some(limit) => resources.largest_cluster = limit,
            None => return Ok((plan, function, launch)),
        }
    }
}
