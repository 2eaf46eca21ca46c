//! Chooses a kernel that quantizes to an MX format or to NVFP4.

use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::is_column_major;
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, has_vectors};
use crate::ops::quantize::{Quantization, WordOrder};
use crate::{DType, Result, ScaleRule, Settings};

const CHUNK: usize = 8;
/// The values of a block that one thread stores, where `x` is column-major.
const PATCH_HEIGHT: usize = 16;

kernel_struct! {
    pub(crate) struct Parameters {
        x: Strided,
        values: Strided,
        scales: Strided,
        /// At address zero if there is none.
        tensor_scale: Strided,
        grid: TileGrid,
        rounds_scales_up: u32,
    }
}

/// A kernel of `quantize/microscale.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct MicroscaleKernel {
    /// The type of `x`.
    pub input: DType,
    /// E4M3, E5M2, or E2M1x2.
    pub values: DType,
    /// E8M0 or E4M3.
    pub scales: DType,
    /// Whether `x` and the values have aligned, contiguous lines.
    pub vectors: bool,
    /// Whether the lines of `x` are its columns, so that the grid covers its transpose.
    pub transposes: bool,
    pub word_order: Option<WordOrder>,
}

impl MicroscaleKernel {
    fn tile(&self) -> TileShape {
        // Enough registers for all of a thread's loads to be in flight at once.
        let roomy = self.input == DType::F32 || !self.vectors;
        let (rows, cols, blocks_per_sm) = match self.transposes {
            true => (8 * PATCH_HEIGHT, 128, if roomy { 2 } else { 4 }),
            false => (16, 256, if roomy { 4 } else { 8 }),
        };
        TileShape { rows, cols, chunk: CHUNK, threads: 128, blocks_per_sm }
    }

    fn function(&self) -> &'static str {
        if self.transposes { "microscale_columns" } else { "microscale_rows" }
    }
}

impl KernelSpec for MicroscaleKernel {
    fn name(&self) -> String {
        let Self { input, values, scales, .. } = self;
        let strided = if self.vectors { "" } else { "_strided" };
        let packed = match self.word_order {
            None => "",
            Some(WordOrder::Rows) => "_packed",
            Some(WordOrder::Tiles) => "_tiled",
        };
        format!("ferrogemm_{}_{input}_{values}_{scales}{packed}{strided}", self.function())
    }

    fn source(&self) -> String {
        let types = [("Input", self.input), ("Values", self.values), ("Scale", self.scales)];
        self.tile().source_with_types::<Parameters>(
            &self.name(),
            ["quantize/microscale", self.function()],
            &types.map(|(alias, dtype)| (alias, Some(dtype))),
            &[
                ("VECTORS", &self.vectors),
                ("PACKS_SCALES", &self.word_order.is_some()),
                ("TILES_WORDS", &(self.word_order == Some(WordOrder::Tiles))),
            ],
        )
    }
}

pub(crate) fn plan(
    job: &Quantization,
    settings: Settings,
) -> Result<KernelCall<MicroscaleKernel, Parameters>> {
    let [batch, rows, cols] = job.shape;
    let per_element = job.values.dtype.values_per_element();
    let stores_runs_of = |len| has_vectors(&job.values, cols / per_element, len / per_element);
    let transposes = is_column_major(&job.x)
        && has_vectors(&job.x.transposed(), rows, CHUNK)
        && stores_runs_of(PATCH_HEIGHT);
    let kernel = MicroscaleKernel {
        input: job.x.dtype,
        values: job.values.dtype,
        scales: job.format.scale(),
        vectors: transposes || (has_vectors(&job.x, cols, CHUNK) && stores_runs_of(CHUNK)),
        transposes,
        word_order: job.word_order,
    };
    let (x, shape) =
        if transposes { (job.x.transposed(), [batch, cols, rows]) } else { (job.x, job.shape) };
    let (grid, launch) = kernel.tile().cover(shape, settings)?;
    let parameters = Parameters {
        x: x.into(),
        values: job.values.into(),
        scales: job.scales.into(),
        tensor_scale: job.tensor_scale.map(Strided::from).unwrap_or_default(),
        grid,
        rounds_scales_up: (job.rule == ScaleRule::Ceil).into(),
    };
    Ok(KernelCall { kernel, launch, parameters })
}
