//! The kernel that makes both BF16 operands of an MXFP8 layer.

use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::elementwise::TileGrid;
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, has_vectors};
use crate::ops::dequantize::Dequantization;
use crate::ops::dequantize::gpu::{self, DequantizeKernel, DequantizeView, TILE};
use crate::ops::gemm::job::Product;
use crate::tensor::Matrices;
use crate::{DType, Result, Settings};

kernel_struct! {
    pub(crate) struct Parameters {
        weight: DequantizeView,
        x: Strided,
        rounded: Strided,
        /// The weight's tiles, and from row `x_start` on those of the activations.
        grid: TileGrid,
        x_start: u32,
        x_rows: u32,
    }
}

/// A kernel of `gemm/pre_pass/dequantize_layer.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DequantizeLayerKernel {
    input: DType,
    weight: DequantizeKernel,
}

impl KernelSpec for DequantizeLayerKernel {
    fn name(&self) -> String {
        format!("ferrogemm_dequantize_layer_{}_{}", self.input, self.weight.values)
    }

    fn source(&self) -> String {
        let function = ["gemm/pre_pass/dequantize_layer", "dequantize_layer"];
        self.weight.source_of::<Parameters>(&self.name(), function, Some(self.input))
    }
}

/// Whether the kernel can read these activations and this FP8 weight.
pub(crate) fn suits(layer: &Product) -> bool {
    [layer.a, layer.b].iter().all(|factor| has_vectors(&factor.values, layer.k, TILE.chunk))
}

/// For a layer that [`suits`] it, and targets with aligned rows.
pub(crate) fn plan(
    layer: &Product,
    [rounded, out]: [Matrices; 2],
    settings: Settings,
) -> Result<KernelCall<DequantizeLayerKernel, Parameters>> {
    let &Product { m, n, k, a, b, .. } = layer;
    let scales = b.scales.expect("the weight is quantized");
    let weight =
        gpu::plan(&Dequantization { shape: [1, n, k], values: b.values, scales, out }, settings)?;
    let x_start = n.next_multiple_of(TILE.rows);
    let (grid, launch) = TILE.cover([1, x_start + m, k], settings)?;
    let parameters = Parameters {
        weight: weight.parameters.job,
        x: a.values.into(),
        rounded: rounded.into(),
        grid,
        x_start: x_start as u32,
        x_rows: m as u32,
    };
    let kernel = DequantizeLayerKernel { input: a.values.dtype, weight: weight.kernel };
    Ok(KernelCall { kernel, launch, parameters })
}
