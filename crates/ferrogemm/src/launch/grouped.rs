//! Launches a product whose rows come in groups.

use super::gemm::{self, Prepared};
use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::ops::gemm::Product;
use crate::ops::grouped::{Form, Groups};
use crate::plan::gemm::parameters::RowGroupsView;
use crate::plan::gemm::problem::{Problem, Schedule};
use crate::plan::label_runs::{self, LabelRunsKernel};
use crate::plan::path::KernelPath;
use crate::{Result, Settings};

/// Describes the typical group that has any rows, since the real ones are known only on the device.
pub(crate) fn problem(product: &Product, groups: &Groups, path: KernelPath) -> Problem {
    let mut problem = gemm::problem(product, path);
    let (busy_groups, rows) = groups.typical(product.batch);
    problem.schedule = Schedule::RowGroups;
    problem.batch = busy_groups as u32;
    problem.a.len = rows as u32;
    problem.a.has_output_lines = false;
    if groups.form != Form::Counts {
        // A group may start at any row, which neither a block of scales nor a box's lines can.
        problem.a.has_row_scales = problem.is_scaled();
        problem.a.is_k_major = true;
    }
    problem
}

/// The groups as a kernel reads them. Labels need their list of runs as well.
pub(crate) fn view(product: &Product, groups: &Groups) -> RowGroupsView {
    RowGroupsView {
        address: groups.entries.address,
        entry_bytes: (groups.entries.col_stride * size_of::<i32>()) as u64,
        runs: 0,
        form: groups.form as u32,
        count: product.batch as i32,
        rows: product.m as i32,
        alignment: groups.alignment as u32,
        zeros_alignment: groups.zeros_alignment as u32,
        is_settled: groups.is_settled.into(),
    }
}

/// The whole view. For labels this enqueues the search for their runs, and returns its memory too.
pub(crate) fn readable<'q>(
    queue: &'q Queue,
    settings: Settings,
    product: &Product,
    groups: &Groups,
) -> Result<(RowGroupsView, Option<Scratch<'q>>)> {
    let has_labels = groups.form == Form::Labels;
    let runs =
        has_labels.then(|| Scratch::new(queue, label_runs::list_bytes(product.m))).transpose()?;
    let view =
        RowGroupsView { runs: runs.as_ref().map_or(0, Scratch::address), ..view(product, groups) };
    if has_labels {
        let function = queue.gpu.function(&LabelRunsKernel)?;
        let launch = Launch::new(1, label_runs::THREADS, settings);
        // SAFETY: the labels are a validated view, and the list has room for any labels.
        unsafe { queue.launch(function, &launch, &label_runs::Parameters { groups: view })? };
    }
    Ok((view, runs))
}

pub(crate) fn grouped_gemm(
    queue: &Queue,
    settings: Settings,
    product: &Product,
    groups: &Groups,
) -> Result<()> {
    let problem = problem(product, groups, KernelPath::of(queue.gpu.spec(), &settings));
    let mut prepared = Prepared::new(queue, settings, product, &problem)?;
    let (view, _runs) = readable(queue, settings, product, groups)?;
    prepared.parameters.groups = view;
    // SAFETY: the kernel clamps what it reads from the groups, and the list outlives it.
    unsafe { prepared.launch() }
}
