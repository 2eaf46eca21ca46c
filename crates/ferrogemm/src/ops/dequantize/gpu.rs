//! The kernel that dequantizes any format.

use super::Dequantization;
use crate::format::Scales;
use crate::jit::{KernelField, KernelSpec, kernel_struct};
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::scale_view::ScaleView;
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, has_vectors, is_column_major};
use crate::{DType, Result, Settings};

pub(crate) const TILE: TileShape =
    TileShape { rows: 16, cols: 256, chunk: 8, threads: 128, blocks_per_sm: 4 };

kernel_struct! {
    pub(crate) struct DequantizeView {
        values: Strided,
        scales: ScaleView,
        out: Strided,
        grid: TileGrid,
    }
}

kernel_struct! {
    pub(crate) struct Parameters {
        job: DequantizeView,
    }
}

/// A kernel of `dequantize/dequantize.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DequantizeKernel {
    pub values: DType,
    pub scales: DType,
    pub output: DType,
    pub has_zero_points: bool,
    pub has_scale_per_column: bool,
    /// Whether all rows of a tile take the same scales.
    pub rows_share_scales: bool,
    /// Whether the values have aligned, contiguous rows.
    pub vector_loads: bool,
    /// Whether the result has.
    pub vector_stores: bool,
}

impl DequantizeKernel {
    /// The source of any kernel that calls `dequantize_tile`, perhaps beside work on an `input`.
    pub fn source_of<P: KernelField>(
        &self,
        name: &str,
        function: [&str; 2],
        input: Option<DType>,
    ) -> String {
        let types = [
            ("Input", input),
            ("Values", Some(self.values)),
            ("Scale", Some(self.scales)),
            ("ZeroPoint", self.has_zero_points.then_some(DType::U8)),
            ("Output", Some(self.output)),
        ];
        // A scale for each value takes more registers.
        let is_crowded = self.has_scale_per_column && !self.rows_share_scales;
        let tile = TileShape { blocks_per_sm: TILE.blocks_per_sm - u32::from(is_crowded), ..TILE };
        tile.source_with_types::<P>(
            name,
            function,
            &types,
            &[
                ("SCALE_PER_COLUMN", &self.has_scale_per_column),
                ("ROWS_SHARE_SCALES", &self.rows_share_scales),
                ("VECTOR_LOADS", &self.vector_loads),
                ("VECTOR_STORES", &self.vector_stores),
            ],
        )
    }
}

impl KernelSpec for DequantizeKernel {
    fn name(&self) -> String {
        let Self { values, scales, output, .. } = self;
        let zero_points = if self.has_zero_points { "_zp" } else { "" };
        let columns = if self.has_scale_per_column { "_columns" } else { "" };
        let strided = if self.vector_loads && self.vector_stores { "" } else { "_strided" };
        format!("ferrogemm_dequantize_{values}_{scales}{zero_points}_{output}{columns}{strided}")
    }

    fn source(&self) -> String {
        self.source_of::<Parameters>(&self.name(), ["dequantize/dequantize", "dequantize"], None)
    }
}

pub(crate) fn plan(
    job: &Dequantization,
    settings: Settings,
) -> Result<KernelCall<DequantizeKernel, Parameters>> {
    let Dequantization { shape, values, scales, out } = along_the_output(job);
    let (cols, per_element) = (shape[2], values.dtype.values_per_element());
    let has_scale_per_column = scales.k_per_scale() == 1;
    let kernel = DequantizeKernel {
        values: values.dtype,
        scales: scales.dtype(),
        output: out.dtype,
        has_zero_points: scales.zero_points.is_some(),
        has_scale_per_column,
        // Elsewhere it saves too few loads to be worth another kernel.
        rows_share_scales: has_scale_per_column
            && scales.rows_per_scale().is_multiple_of(TILE.rows),
        vector_loads: has_vectors(&values, cols / per_element, TILE.chunk / per_element),
        vector_stores: has_vectors(&out, cols, TILE.chunk),
    };
    let (grid, launch) = TILE.cover(shape, settings)?;
    let job =
        DequantizeView { values: values.into(), scales: scales.into(), out: out.into(), grid };
    Ok(KernelCall { kernel, launch, parameters: Parameters { job } })
}

/// Transposes a job whose output lies by columns. Only FP8 with FP32 scales reads well either way.
fn along_the_output(job: &Dequantization) -> Dequantization {
    let &Dequantization { shape: [batch, rows, cols], values, scales, out } = job;
    if !is_column_major(&out) || (values.dtype, scales.dtype()) != (DType::E4M3, DType::F32) {
        return *job;
    }
    let scales = Scales::of(scales.entries.transposed(), scales.format.t());
    Dequantization {
        shape: [batch, cols, rows],
        values: values.transposed(),
        scales,
        out: out.transposed(),
    }
}
