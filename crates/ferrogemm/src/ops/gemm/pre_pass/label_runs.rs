//! The kernel that turns per-row labels into a list of runs.

use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::KernelCall;
use crate::kernel::source::Source;
use crate::kernel::strided::Strided;
use crate::ops::gemm::tiled::parameters::RowGroupsView;
use crate::{Result, Settings};

const THREADS: u32 = 1024;

kernel_struct! {
    pub(crate) struct Parameters {
        groups: RowGroupsView,
    }
}

/// Every row may start a run, and the list has a count in front and an end behind.
fn list_bytes(rows: usize) -> usize {
    (rows + 2) * size_of::<i32>()
}

/// The kernel of `gemm/pre_pass/label_runs.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LabelRunsKernel;

impl KernelSpec for LabelRunsKernel {
    fn name(&self) -> String {
        "ferrogemm_label_runs".into()
    }

    fn source(&self) -> String {
        Source::new()
            .declare::<Strided>()
            .declare::<Parameters>()
            .include("gemm/pre_pass/label_runs")
            .finish(&self.name(), THREADS, 1, "find_label_runs")
    }
}

/// Enqueues the search, and returns the groups with their list of runs.
///
/// # Safety
/// The labels and the memory that `allocate` gives must be on the queue's device, and outlast the work.
pub(crate) unsafe fn enqueue(
    queue: &Queue,
    settings: Settings,
    labels: RowGroupsView,
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<RowGroupsView> {
    let groups = RowGroupsView { runs: allocate(list_bytes(labels.rows as usize))?, ..labels };
    let launch = Launch::new(1, THREADS, settings);
    // SAFETY: passed on from the caller, and the list has room for any labels.
    unsafe {
        KernelCall { kernel: LabelRunsKernel, launch, parameters: Parameters { groups } }
            .enqueue(queue)?
    };
    Ok(groups)
}
