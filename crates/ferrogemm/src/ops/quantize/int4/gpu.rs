//! The kernel that quantizes to INT4.

use super::scale_range;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::elementwise::{TileGrid, TileShape};
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, has_vectors};
use crate::ops::quantize::Quantization;
use crate::{DType, Format, Result, Settings};

const TILE: TileShape = TileShape { rows: 16, cols: 256, chunk: 8, threads: 128, blocks_per_sm: 4 };

kernel_struct! {
    pub(crate) struct Parameters {
        x: Strided,
        values: Strided,
        scales: Strided,
        zero_points: Strided,
        grid: TileGrid,
        least_scale: f32,
        largest_scale: f32,
    }
}

/// A kernel of `quantize/int4.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Int4Kernel {
    input: DType,
    format: Format,
    /// Whether `x` and the values have aligned, contiguous rows.
    vectors: bool,
}

impl KernelSpec for Int4Kernel {
    fn name(&self) -> String {
        let strided = if self.vectors { "" } else { "_strided" };
        format!("ferrogemm_quantize_{}_{}{strided}", self.input, self.format)
    }

    fn source(&self) -> String {
        TILE.source_with_types::<Parameters>(
            &self.name(),
            ["quantize/int4", "quantize_int4"],
            &[("Input", Some(self.input)), ("Scale", Some(self.format.scale()))],
            &[
                ("GROUP", &self.format.block()[1]),
                ("HAS_ZERO_POINTS", &self.format.has_zero_points()),
                ("VECTORS", &self.vectors),
            ],
        )
    }
}

pub(crate) fn plan(
    job: &Quantization,
    settings: Settings,
) -> Result<KernelCall<Int4Kernel, Parameters>> {
    let &Quantization { shape: shape @ [.., cols], format, x, values, .. } = job;
    let vectors =
        has_vectors(&x, cols, TILE.chunk) && has_vectors(&values, cols / 2, TILE.chunk / 2);
    let (grid, launch) = TILE.cover(shape, settings)?;
    let [least_scale, largest_scale] = scale_range(format.scale());
    let parameters = Parameters {
        x: x.into(),
        values: values.into(),
        scales: job.scales.into(),
        zero_points: job.zero_points.map(Strided::from).unwrap_or_default(),
        grid,
        least_scale,
        largest_scale,
    };
    Ok(KernelCall { kernel: Int4Kernel { input: x.dtype, format, vectors }, launch, parameters })
}
