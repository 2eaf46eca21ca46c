//! Chooses a dequantizing kernel.

use super::cast::{CastPlan, TileGrid, TileShape, has_vectors, is_column_major};
use super::strided::Strided;
use crate::jit::{KernelSpec, kernel_struct};
use crate::ops::dequantize::Dequantization;
use crate::{DType, Result, Settings};

const TILE: TileShape = TileShape { rows: 32, cols: 128, chunk: 8, threads: 128, blocks_per_sm: 2 };

kernel_struct! {
    pub(crate) struct Parameters {
        values: Strided,
        scales: Strided,
        out: Strided,
        grid: TileGrid,
    }
}

/// A kernel of `cast/dequantize.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DequantizeKernel {
    /// The type of the result.
    pub output: DType,
    /// 1 or 128, along rows and along columns.
    pub values_per_scale: [usize; 2],
    /// Whether the values have aligned, contiguous rows.
    pub vector_loads: bool,
    /// Whether the result has.
    pub vector_stores: bool,
}

impl KernelSpec for DequantizeKernel {
    fn name(&self) -> String {
        let [rows, cols] = self.values_per_scale;
        let strided = if self.vector_loads && self.vector_stores { "" } else { "_strided" };
        format!("ferrogemm_dequantize_{rows}x{cols}_{}{strided}", self.output)
    }

    fn source(&self) -> String {
        TILE.source::<Parameters>(
            &self.name(),
            ["dequantize", "dequantize"],
            ("Output", self.output),
            &[
                ("ROWS_PER_SCALE", &self.values_per_scale[0]),
                ("COLS_PER_SCALE", &self.values_per_scale[1]),
                ("VECTOR_LOADS", &self.vector_loads),
                ("VECTOR_STORES", &self.vector_stores),
            ],
        )
    }
}

pub(crate) fn plan(
    job: &Dequantization,
    settings: Settings,
) -> Result<CastPlan<DequantizeKernel, Parameters>> {
    let job = if is_column_major(&job.out) { job.transposed() } else { *job };
    let kernel = DequantizeKernel {
        output: job.out.dtype,
        values_per_scale: job.values_per_scale,
        vector_loads: has_vectors(&job.values, job.shape[2], TILE.chunk),
        vector_stores: has_vectors(&job.out, job.shape[2], TILE.chunk),
    };
    let (grid, launch) = TILE.cover(job.shape, settings)?;
    let [values, scales, out] = [job.values, job.scales, job.out].map(Strided::from);
    Ok(CastPlan { kernel, launch, parameters: Parameters { values, scales, out, grid } })
}
