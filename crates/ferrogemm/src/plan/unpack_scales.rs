//! Plans the kernel that turns E8M0 scales into FP32 ones.

use super::cast::{CastPlan, TileGrid, TileShape};
use super::scale_view::ScaleView;
use super::strided::Strided;
use crate::jit::{KernelSpec, kernel_struct};
use crate::ops::matrices::Matrices;
use crate::ops::scales::Scales;
use crate::{DType, Result, Settings};

const TILE: TileShape = TileShape { rows: 16, cols: 32, chunk: 1, threads: 256, blocks_per_sm: 4 };

kernel_struct! {
    pub(crate) struct Parameters {
        scales: ScaleView,
        out: Strided,
        grid: TileGrid,
    }
}

/// The kernel of `cast/unpack_scales.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UnpackScalesKernel;

impl KernelSpec for UnpackScalesKernel {
    fn name(&self) -> String {
        "ferrogemm_unpack_scales".into()
    }

    fn source(&self) -> String {
        TILE.source::<Parameters>(&self.name(), ["unpack_scales"; 2], ("Scale", DType::E8M0), &[])
    }
}

/// For `count` scales along K in each of `rows` rows.
pub(crate) fn plan(
    scales: Scales,
    out: Matrices,
    [batch, rows, count]: [usize; 3],
    settings: Settings,
) -> Result<CastPlan<UnpackScalesKernel, Parameters>> {
    let (grid, launch) = TILE.cover([batch, count, rows], settings)?;
    let parameters = Parameters { scales: scales.into(), out: out.into(), grid };
    Ok(CastPlan { kernel: UnpackScalesKernel, launch, parameters })
}
