//! Chooses a quantizing kernel.

use crate::format::SCALE_BLOCK;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::is_column_major;
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, VECTOR_BYTES, has_vectors};
use crate::ops::quantize::Quantization;
use crate::tensor::check::MAX_AXIS;
use crate::{DType, Format, Result, Settings};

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

/// A kernel of `quantize/block_fp8.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct QuantizeKernel {
    /// The type of `x`.
    pub input: DType,
    /// Which values share a scale.
    pub format: Format,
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
        let (rows, cols, blocks_per_sm) = match self.format {
            Format::FP8_TOKEN => (32, SCALE_BLOCK, if roomy { 4 } else { 8 }),
            Format::FP8_ROW => (1, MAX_AXIS, if roomy { 4 } else { 8 }),
            _ => (SCALE_BLOCK, SCALE_BLOCK, if roomy { 2 } else { 4 }),
        };
        TileShape { rows, cols, chunk: CHUNK, threads: 128, blocks_per_sm }
    }

    fn function(&self) -> &'static str {
        match self.format {
            Format::FP8_TOKEN => "quantize_per_token",
            Format::FP8_CHANNEL => "quantize_per_channel",
            Format::FP8_ROW => "quantize_per_row",
            _ => "quantize_per_block",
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
            ["quantize/block_fp8", self.function()],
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
) -> Result<KernelCall<QuantizeKernel, Parameters>> {
    let job = if is_column_major(&job.x) { job.transposed() } else { *job };
    let [_, rows, cols] = job.shape;
    let transposed_stores = job.format.block()[0] == SCALE_BLOCK
        && has_vectors(&job.values.transposed(), rows, VECTOR_BYTES);
    let kernel = QuantizeKernel {
        input: job.x.dtype,
        format: job.format,
        vector_loads: has_vectors(&job.x, cols, CHUNK),
        vector_stores: transposed_stores || has_vectors(&job.values, cols, CHUNK),
        transposed_stores,
    };
    let (grid, launch) = kernel.tile().cover(job.shape, settings)?;
    let [x, values, scales] = [job.x, job.values, job.scales].map(Strided::from);
    let power_of_two_scales = job.power_of_two_scales.into();
    let parameters = Parameters { x, values, scales, grid, power_of_two_scales };
    Ok(KernelCall { kernel, launch, parameters })
}
