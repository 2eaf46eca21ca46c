//! The kernel that turns per-row labels into a list of runs.

use super::gemm::parameters::RowGroupsView;
use super::source::Source;
use super::strided::Strided;
use crate::jit::{KernelSpec, kernel_struct};

pub(crate) const THREADS: u32 = 1024;

kernel_struct! {
    pub(crate) struct Parameters {
        groups: RowGroupsView,
    }
}

/// Every row may start a run, and the list has a count in front and an end behind.
pub(crate) fn list_bytes(rows: usize) -> usize {
    (rows + 2) * size_of::<i32>()
}

/// The kernel of `schedule/label_runs.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LabelRunsKernel;

impl KernelSpec for LabelRunsKernel {
    fn name(&self) -> String {
        "ferrogemm_label_runs".into()
    }

    fn source(&self) -> String {
        Source::new()
            .declare::<Strided>()
            .declare::<Parameters>()
            .include("schedule/label_runs")
            .finish(&self.name(), THREADS, 1, "find_label_runs")
    }
}
