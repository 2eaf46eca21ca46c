//! Plans the passes that find the largest finite magnitude of each matrix.

use super::cast::{CastPlan, TileGrid, TileShape, has_vectors, is_column_major};
use super::strided::Strided;
use crate::jit::{KernelSpec, kernel_struct};
use crate::ops::matrices::Matrices;
use crate::{DType, Result, Settings};

const TILE: TileShape = TileShape { rows: 32, cols: 256, chunk: 8, threads: 256, blocks_per_sm: 4 };
/// Up to this many tiles, one block is quicker than a second launch.
const TILES_OF_ONE_BLOCK: usize = 4;

kernel_struct! {
    pub(crate) struct Parameters {
        x: Strided,
        out: Strided,
        grid: TileGrid,
        /// Blocks for each matrix. Several each store their largest magnitude, and one the scale.
        parts: u32,
    }
}

/// The kernel of `cast/tensor_scale.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorScaleKernel {
    /// The type of `x`.
    pub input: DType,
    /// Whether `x` has aligned, contiguous rows.
    pub vectors: bool,
}

impl KernelSpec for TensorScaleKernel {
    fn name(&self) -> String {
        format!(
            "ferrogemm_tensor_scale_{}{}",
            self.input,
            if self.vectors { "" } else { "_strided" }
        )
    }

    fn source(&self) -> String {
        let (function, input) = (["tensor_scale"; 2], ("Input", self.input));
        TILE.source::<Parameters>(&self.name(), function, input, &[("VECTORS", &self.vectors)])
    }
}

/// How many blocks should share each matrix of a non-empty stack.
pub(crate) fn parts([batch, rows, cols]: [usize; 3], sms: u32) -> usize {
    let tiles = rows.div_ceil(TILE.rows) * cols.div_ceil(TILE.cols);
    let room = (sms * TILE.blocks_per_sm) as usize / batch;
    if tiles <= TILES_OF_ONE_BLOCK { 1 } else { tiles.min(room).max(1) }
}

pub(crate) fn plan(
    [batch, rows, cols]: [usize; 3],
    x: Matrices,
    out: Matrices,
    parts: usize,
    settings: Settings,
) -> Result<CastPlan<TensorScaleKernel, Parameters>> {
    let (x, rows, cols) =
        if is_column_major(&x) { (x.transposed(), cols, rows) } else { (x, rows, cols) };
    let kernel = TensorScaleKernel { input: x.dtype, vectors: has_vectors(&x, cols, TILE.chunk) };
    let (grid, mut launch) = TILE.cover([batch, rows, cols], settings)?;
    launch.grid[0] = (batch * parts) as u32;
    let parameters = Parameters { x: x.into(), out: out.into(), grid, parts: parts as u32 };
    Ok(CastPlan { kernel, launch, parameters })
}
