//! Chooses the kernel that dequantizes any format.

use super::cast::{CastPlan, TileGrid, TileShape, has_vectors};
use super::scale_view::ScaleView;
use super::strided::Strided;
use crate::jit::{KernelSpec, kernel_struct};
use crate::ops::dequantize::Decoding;
use crate::ops::operand::values_per_element;
use crate::{DType, Result, Settings};

pub(super) const TILE: TileShape =
    TileShape { rows: 16, cols: 256, chunk: 8, threads: 128, blocks_per_sm: 4 };

kernel_struct! {
    pub(crate) struct DecodingView {
        values: Strided,
        scales: ScaleView,
        out: Strided,
        grid: TileGrid,
    }
}

kernel_struct! {
    pub(crate) struct Parameters {
        decoding: DecodingView,
    }
}

/// A kernel of `cast/decode.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DecodeKernel {
    /// E4M3, E5M2, or U8 for pairs of FP4.
    pub values: DType,
    /// FP32, E8M0 or E4M3.
    pub scales: DType,
    /// The type of the result.
    pub output: DType,
    /// Whether the values and the result have aligned, contiguous rows.
    pub vectors: bool,
}

impl KernelSpec for DecodeKernel {
    fn name(&self) -> String {
        let strided = if self.vectors { "" } else { "_strided" };
        format!("ferrogemm_decode_{}_{}_{}{strided}", self.values, self.scales, self.output)
    }

    fn source(&self) -> String {
        TILE.source_with_types::<Parameters>(
            &self.name(),
            ["decode", "decode"],
            &[
                ("Values", Some(self.values)),
                ("Scale", Some(self.scales)),
                ("Output", Some(self.output)),
            ],
            &[("VECTORS", &self.vectors)],
        )
    }
}

pub(crate) fn plan(
    job: &Decoding,
    settings: Settings,
) -> Result<CastPlan<DecodeKernel, Parameters>> {
    let (values, cols) = (job.factor.values, job.shape[2]);
    let scales = job.factor.scales.expect("only quantized operands are decoded");
    let per_element = values_per_element(values.dtype);
    let kernel = DecodeKernel {
        values: values.dtype,
        scales: scales.dtype(),
        output: job.out.dtype,
        vectors: has_vectors(&values, cols / per_element, TILE.chunk / per_element)
            && has_vectors(&job.out, cols, TILE.chunk),
    };
    let (grid, launch) = TILE.cover(job.shape, settings)?;
    let decoding =
        DecodingView { values: values.into(), scales: scales.into(), out: job.out.into(), grid };
    Ok(CastPlan { kernel, launch, parameters: Parameters { decoding } })
}
