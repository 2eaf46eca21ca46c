//! Plans the kernel that makes both BF16 operands of an MXFP8 layer.

use super::cast::{CastPlan, TileGrid, has_vectors};
use super::decode::{self, DecodingView, TILE};
use super::strided::Strided;
use crate::jit::{KernelSpec, kernel_struct};
use crate::ops::dequantize::Decoding;
use crate::ops::gemm::Product;
use crate::ops::matrices::Matrices;
use crate::{DType, Result, Settings};

kernel_struct! {
    pub(crate) struct Parameters {
        /// Of the weight.
        decoding: DecodingView,
        x: Strided,
        rounded: Strided,
        /// The weight's tiles, and from row `x_start` on those of the activations.
        grid: TileGrid,
        x_start: u32,
        x_rows: u32,
    }
}

/// A kernel of `cast/widen_layer.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WidenLayerKernel {
    input: DType,
    weight: DType,
}

impl KernelSpec for WidenLayerKernel {
    fn name(&self) -> String {
        format!("ferrogemm_widen_layer_{}_{}", self.input, self.weight)
    }

    fn source(&self) -> String {
        let types = [
            ("Input", self.input),
            ("Values", self.weight),
            ("Scale", DType::E8M0),
            ("Output", DType::BF16),
        ];
        TILE.source_with_types::<Parameters>(
            &self.name(),
            ["widen_layer"; 2],
            &types.map(|(alias, dtype)| (alias, Some(dtype))),
            &[("VECTORS", &true)],
        )
    }
}

/// Whether the kernel can read these activations and this FP8 weight.
pub(crate) fn suits(layer: &Product) -> bool {
    [layer.a, layer.b].iter().all(|factor| has_vectors(&factor.values, layer.k, TILE.chunk))
}

/// For a layer that [`suits`] it, and targets with aligned rows.
pub(crate) fn plan(
    layer: &Product,
    [rounded, decoded]: [Matrices; 2],
    settings: Settings,
) -> Result<CastPlan<WidenLayerKernel, Parameters>> {
    let &Product { m, n, k, a, b, .. } = layer;
    let weight = decode::plan(&Decoding { shape: [1, n, k], factor: b, out: decoded }, settings)?;
    let x_start = n.next_multiple_of(TILE.rows);
    let (grid, launch) = TILE.cover([1, x_start + m, k], settings)?;
    let parameters = Parameters {
        decoding: weight.parameters.decoding,
        x: a.values.into(),
        rounded: rounded.into(),
        grid,
        x_start: x_start as u32,
        x_rows: m as u32,
    };
    let kernel = WidenLayerKernel { input: a.values.dtype, weight: b.values.dtype };
    Ok(CastPlan { kernel, launch, parameters })
}
