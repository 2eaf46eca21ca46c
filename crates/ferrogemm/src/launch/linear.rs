//! Launches an MXFP8 layer whose operands would each be widened to BF16.

use super::{cast, gemm, mixed};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::ops::gemm::Product;
use crate::ops::matrices::Matrices;
use crate::ops::operand::Factor;
use crate::plan::path::KernelPath;
use crate::plan::repack::target;
use crate::plan::widen_layer;
use crate::{DType, Result, Settings};

/// Whether [`run`] serves a layer whose `a` is still to be quantized to MXFP8.
pub(crate) fn applies(queue: &Queue, settings: Settings, layer: &Product) -> bool {
    // Blackwell multiplies such operands as they are.
    KernelPath::of(queue.gpu.spec(), &settings) == KernelPath::Hopper
        && mixed::widening_pays(layer, settings)
        && layer.b.scales.is_some_and(|scales| scales.dtype() == DType::E8M0)
        && widen_layer::suits(layer)
}

pub(crate) fn run(queue: &Queue, settings: Settings, layer: &Product) -> Result<()> {
    let room = |factor: Factor, rows| -> Result<_> {
        let like = Matrices { dtype: DType::BF16, ..factor.values };
        let (layout, bytes) = target(&like, [1, rows, layer.k]);
        let scratch = Scratch::new(queue, bytes)?;
        let values = Matrices { address: scratch.address(), ..layout };
        Ok((Factor { values, scales: None }, scratch))
    };
    let ((a, _a_copy), (b, _b_copy)) = (room(layer.a, layer.m)?, room(layer.b, layer.n)?);
    // SAFETY: the layer describes validated views, and scratch is released in stream order.
    unsafe { cast::run(queue, &widen_layer::plan(layer, [a.values, b.values], settings)?)? };
    gemm::gemm(queue, settings, &Product { a, b, ..*layer })
}
