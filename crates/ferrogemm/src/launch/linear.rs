//! Launches an MXFP8 layer whose operands would each be widened to BF16.

use super::{cast, gemm, mixed, repack};
use crate::cuda::queue::Queue;
use crate::ops::gemm::Product;
use crate::ops::matrices::Matrices;
use crate::ops::operand::Factor;
use crate::plan::path::KernelPath;
use crate::plan::widen_layer;
use crate::{DType, Result, Settings};

/// Whether [`run`] serves a layer whose `a` is still to be quantized to MXFP8.
pub(crate) fn applies(queue: &Queue, settings: Settings, layer: &Product) -> bool {
    // Blackwell multiplies such operands as they are.
    KernelPath::of(queue.gpu.spec(), &settings) != KernelPath::Blackwell
        && mixed::widening_pays(layer, settings)
        && layer.b.scales.is_some_and(|scales| scales.dtype() == DType::E8M0)
        && widen_layer::suits(layer)
}

pub(crate) fn run(queue: &Queue, settings: Settings, layer: &Product) -> Result<()> {
    let room = |factor: Factor, rows| {
        repack::room(queue, Matrices { dtype: DType::BF16, ..factor.values }, [1, rows, layer.k])
    };
    let ((_a_copy, a), (_b_copy, b)) = (room(layer.a, layer.m)?, room(layer.b, layer.n)?);
    // SAFETY: the layer describes validated views, and scratch is released in stream order.
    unsafe { cast::run(queue, &widen_layer::plan(layer, [a, b], settings)?)? };
    let [a, b] = [a, b].map(|values| Factor { values, scales: None });
    gemm::gemm(queue, settings, &Product { a, b, ..*layer })
}
