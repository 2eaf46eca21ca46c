//! The kernel that turns per-row labels into a list of runs.

use super::gemm::parameters::RowGroupsView;
use super::strided::Strided;
use crate::jit::{KernelField, KernelSpec, entry_point, kernel_struct};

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
        let mut source = String::from("#include \"common/types.cuh\"\n\n");
        Strided::declare(&mut source);
        Parameters::declare(&mut source);
        source
            + "#include \"schedule/label_runs.cuh\"\n\n"
            + &entry_point(&self.name(), THREADS, 1, "find_label_runs")
    }
}
