//! The kernel that adds up partial results.

use super::Sum;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::KernelCall;
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::strided::Strided;
use crate::{DType, Result, Settings};

const TILE: TileShape = TileShape { rows: 8, cols: 32, chunk: 1, threads: 256, blocks_per_sm: 4 };

kernel_struct! {
    pub(crate) struct Parameters {
        terms: Strided,
        c: Strided,
        out: Strided,
        grid: TileGrid,
        term_bytes: u64,
        count: u32,
    }
}

/// A kernel of `sum/sum.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SumKernel {
    /// The type of the result.
    pub output: DType,
    /// The type of a tensor that is added last.
    pub addend: Option<DType>,
}

impl KernelSpec for SumKernel {
    fn name(&self) -> String {
        let addend = self.addend.map(|dtype| format!("_plus_{dtype}")).unwrap_or_default();
        format!("ferrogemm_sum_{}{addend}", self.output)
    }

    fn source(&self) -> String {
        TILE.source::<Parameters>(
            &self.name(),
            ["sum/sum", &format!("SumInto<{}>::run", self.output)],
            ("Addend", self.addend.unwrap_or(DType::F32)),
            &[("HAS_ADDEND", &self.addend.is_some())],
        )
    }
}

pub(crate) fn plan(sum: &Sum, settings: Settings) -> Result<KernelCall<SumKernel, Parameters>> {
    let kernel = SumKernel { output: sum.out.dtype, addend: sum.c.map(|c| c.dtype) };
    let (grid, launch) = TILE.cover(sum.shape, settings)?;
    let parameters = Parameters {
        terms: sum.terms.into(),
        c: sum.c.map(Strided::from).unwrap_or_default(),
        out: sum.out.into(),
        grid,
        term_bytes: (sum.term_stride * size_of::<f32>()) as u64,
        count: sum.count as u32,
    };
    Ok(KernelCall { kernel, launch, parameters })
}
