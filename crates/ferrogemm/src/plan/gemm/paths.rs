//! Where the architectures' GEMMs part. They share problems, tilings, schedules and parameters.

use super::GemmPlan;
use super::blackwell::{self, BlackwellKernel};
use super::kernel::GemmKernel;
use super::portable::{self, PortableKernel};
use super::problem::{Problem, Resources};
use super::tiling::Tiling;
use crate::jit::KernelSpec;
use crate::plan::path::KernelPath;

/// A GEMM kernel of any path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PathKernel {
    /// The kernel of `sm90/gemm.cuh`.
    Hopper(GemmKernel),
    /// The kernel of `sm100/gemm.cuh`.
    Blackwell(BlackwellKernel),
    /// The kernel of `sm80/gemm.cuh`.
    Portable(PortableKernel),
}

macro_rules! of_any_path {
    ($any:expr, $kernel:ident => $value:expr) => {
        match $any {
            PathKernel::Hopper($kernel) => $value,
            PathKernel::Blackwell($kernel) => $value,
            PathKernel::Portable($kernel) => $value,
        }
    };
}

impl PathKernel {
    pub(crate) fn threads(&self) -> u32 {
        of_any_path!(self, kernel => kernel.threads())
    }

    pub(crate) fn stages(&self) -> u32 {
        of_any_path!(self, kernel => kernel.stages)
    }

    /// How results reach memory, in words.
    pub(crate) fn way_of_storing(&self) -> &'static str {
        of_any_path!(self, kernel => kernel.way_of_storing())
    }
}

impl KernelSpec for PathKernel {
    fn name(&self) -> String {
        of_any_path!(self, kernel => kernel.name())
    }

    fn source(&self) -> String {
        of_any_path!(self, kernel => kernel.source())
    }

    fn shared_bytes(&self) -> u32 {
        of_any_path!(self, kernel => kernel.shared_bytes())
    }
}

/// The plans of the resources' path that are worth pricing.
pub(super) fn candidates(problem: &Problem, resources: &Resources) -> Vec<GemmPlan> {
    match resources.path {
        KernelPath::Hopper => GemmPlan::hopper_candidates(problem, resources).collect(),
        KernelPath::Blackwell => blackwell::candidates(problem, resources),
        KernelPath::Portable => portable::candidates(problem, resources).collect(),
    }
}

/// The plan with one tiling, unless the problem or the device rules it out.
pub(super) fn plan(problem: &Problem, tiling: Tiling, resources: &Resources) -> Option<GemmPlan> {
    match resources.path {
        KernelPath::Hopper => GemmPlan::for_hopper(problem, tiling, resources),
        KernelPath::Blackwell => blackwell::plan(problem, tiling, resources),
        KernelPath::Portable => portable::plan(problem, tiling, resources),
    }
}
