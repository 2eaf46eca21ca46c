//! Chooses a quantizing kernel.

use super::cast::{CastPlan, TileGrid, TileShape, VECTOR_BYTES, has_vectors, is_column_major};
use super::strided::Strided;
use crate::jit::{KernelSpec, kernel_struct};
use crate::ops::check::MAX_AXIS;
use crate::ops::operand::SCALE_BLOCK;
use crate::ops::quantize::Quantization;
use crate::{Block, DType, Result, Settings};

const CHUNK: usize = 8;

kernel_struct! {
    pub(crate) struct Parameters {
        x: Strided,
        values: Strided,
        scales: Strided,
        grid: TileGrid,
        power_of_two_scales: u32,
    }
}

/// A kernel of `cast/quantize.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QuantizeKernel {
    /// The type of `x`.
    pub input: DType,
    /// Which values share a scale.
    pub block: Block,
    /// Whether `x` has aligned, contiguous rows.
    pub vector_loads: bool,
    /// Whether the values have aligned, contiguous rows, or such columns if transposed.
    pub vector_stores: bool,
    /// Whether the values are stored by column. Only blocks that are 128 tall can be.
    pub transposed_stores: bool,
}

impl QuantizeKernel {
    fn tile(&self) -> TileShape {
        // Enough registers for all of a thread's loads to be in flight at once.
        let roomy = self.input == DType::F32 || !self.vector_loads || !self.vector_stores;
        let (rows, cols, blocks_per_sm) = match self.block {
            Block::PerToken | Block::Mx | Block::Nv => (32, SCALE_BLOCK, if roomy { 4 } else { 8 }),
            Block::PerRow => (1, MAX_AXIS, if roomy { 4 } else { 8 }),
            Block::PerChannel | Block::PerBlock => {
                (SCALE_BLOCK, SCALE_BLOCK, if roomy { 2 } else { 4 })
            }
        };
        TileShape { rows, cols, chunk: CHUNK, threads: 128, blocks_per_sm }
    }

    fn function(&self) -> &'static str {
        match self.block {
            Block::PerToken => "quantize_per_token",
            Block::PerChannel => "quantize_per_channel",
            Block::PerBlock => "quantize_per_block",
            Block::PerRow => "quantize_per_row",
            Block::Mx | Block::Nv => unreachable!("these have kernels of their own"),
        }
    }
}

impl KernelSpec for QuantizeKernel {
    fn name(&self) -> String {
        let strided = if self.vector_loads && self.vector_stores { "" } else { "_strided" };
        let transposed = if self.transposed_stores { "_transposed" } else { "" };
        format!("ferrogemm_{}_{}{transposed}{strided}", self.function(), self.input)
    }

    fn source(&self) -> String {
        self.tile().source::<Parameters>(
            &self.name(),
            ["quantize", self.function()],
            ("Input", self.input),
            &[
                ("VECTOR_LOADS", &self.vector_loads),
                ("VECTOR_STORES", &self.vector_stores),
                ("TRANSPOSED_STORES", &self.transposed_stores),
            ],
        )
    }
}

pub(crate) fn plan(
    job: &Quantization,
    settings: Settings,
) -> Result<CastPlan<QuantizeKernel, Parameters>> {
    let job = if is_column_major(&job.x) { job.transposed() } else { *job };
    let [_, rows, cols] = job.shape;
    let transposed_stores = matches!(job.block, Block::PerChannel | Block::PerBlock)
        && has_vectors(&job.values.transposed(), rows, VECTOR_BYTES);
    let kernel = QuantizeKernel {
        input: job.x.dtype,
        block: job.block,
        vector_loads: has_vectors(&job.x, cols, CHUNK),
        vector_stores: transposed_stores || has_vectors(&job.values, cols, CHUNK),
        transposed_stores,
    };
    let (grid, launch) = kernel.tile().cover(job.shape, settings)?;
    let [x, values, scales] = [job.x, job.values, job.scales].map(Strided::from);
    let power_of_two_scales = job.power_of_two_scales.into();
    let parameters = Parameters { x, values, scales, grid, power_of_two_scales };
    Ok(CastPlan { kernel, launch, parameters })
}
