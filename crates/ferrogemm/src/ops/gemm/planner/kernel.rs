//! One type for the tiled GEMM kernels of all paths.

use crate::jit::KernelSpec;
use crate::ops::gemm::sm80::PortableKernel;
use crate::ops::gemm::sm90::HopperKernel;
use crate::ops::gemm::sm100::BlackwellKernel;

/// A GEMM kernel of any path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PathKernel {
    /// The kernel of `gemm/sm90/gemm.cuh`.
    Hopper(HopperKernel),
    /// The kernel of `gemm/sm100/gemm.cuh`.
    Blackwell(BlackwellKernel),
    /// The kernel of `gemm/sm80/gemm.cuh`.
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
