//! The steps around a layer's two products, one at a time on the caller's buffers. Benchmarks put
//! another library's products between them.

use std::array::from_fn;

use super::Moe;
use super::layer::Layer;
use super::rows::{RowFormat, Rows};
use super::sequence::Sequence;
use super::workspace::{Chain, Placement, ROW_PADDING, Workspace};
use crate::format::SCALE_BLOCK;
use crate::kernel::has_vectors;
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Result, Stream, Tensor, TensorMut};

/// What one kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MoeStep {
    /// Gives each slot its row.
    Sort,
    /// Writes the tokens, quantized if need be, to the rows that the sort gave.
    Gather,
    /// Both, in one launch if there are few slots.
    SortAndGather,
    /// From gates and ups to the rows of the second product.
    Activate,
    /// From the experts' results to the output.
    Combine,
}

/// The memory between the steps. Buffers of rows are all `[rows, cols]`, or all
/// `[E, alignment, cols]` with a matrix for each expert. Only scales may have any strides.
#[derive(Debug)]
pub struct MoeBuffers<'a> {
    /// A power of two that each expert's first row is a multiple of.
    pub alignment: usize,
    /// In order: each slot's row (`[T, top_k]`) and the experts' offsets (`[E + 1]`), both I32;
    /// gathered values and scales; BF16 gates and ups; activated values and scales; BF16 results.
    pub tensors: [TensorMut<'a>; 8],
}

impl Moe<'_> {
    /// Runs one step. Only [`MoeStep::Combine`] writes `out`.
    #[doc(hidden)]
    pub fn run_step(
        &self,
        stream: &Stream,
        step: MoeStep,
        buffers: MoeBuffers<'_>,
        out: TensorMut<'_>,
    ) -> Result<()> {
        let validate = || self.layer_in(&buffers, &out.as_tensor(), stream.device());
        stream.submit_once("run one step of a layer", validate, |(layer, workspace)| {
            let (queue, settings) = (stream.queue(), stream.settings());
            // SAFETY: both describe borrowed views on the stream's device.
            unsafe { Sequence { queue, settings, layer: &layer, workspace: &workspace }.step(step) }
        })
    }

    fn layer_in(
        &self,
        buffers: &MoeBuffers<'_>,
        out: &Tensor<'_>,
        device: Device,
    ) -> Result<(Layer, Workspace)> {
        let layer = self.layer(out, device)?;
        if !layer.is_fp8_swiglu() || layer.shared.is_some() {
            let taken = "block FP8 with SwiGLU and no shared expert";
            return Err(Error::unsupported("gate_up", taken, "the steps of this layer"));
        }
        let tensors: [_; 8] = from_fn(|index| buffers.tensors[index].as_tensor());
        for (index, tensor) in tensors.iter().enumerate() {
            self.check_disjoint(&tensor.named("buffers"))?;
            for other in tensors[..index].iter().chain([out]) {
                check::disjoint("buffers", tensor, &[("another output", Some(other))])?;
            }
        }
        Ok((layer, workspace(&layer, &tensors, buffers.alignment, device)?))
    }
}

fn workspace(
    layer: &Layer,
    tensors: &[Tensor<'_>; 8],
    alignment: usize,
    device: Device,
) -> Result<Workspace> {
    let [slot_rows, offsets, x, x_scales, projected, hidden, hidden_scales, results] = tensors;
    let [matrices, matrix_rows, _] = check::matrix_stack("buffers", x)?;
    let leading = &x.shape()[..x.shape().len() - 1];
    let is_stacked = leading.len() == 2;
    let most_rows = alignment.saturating_mul(layer.experts).saturating_add(layer.slots());
    if !alignment.is_power_of_two()
        || most_rows.max(matrices * matrix_rows) > check::MAX_AXIS
        || (is_stacked && matrix_rows != alignment)
    {
        return Err(Error::invalid(
            "alignment",
            "a power of two that suits the buffers",
            alignment,
        ));
    }

    let view = |tensor: &Tensor<'_>, dtype, shape: &[usize], must_be_dense: bool| {
        check::output("buffers", tensor, device, &[dtype])?;
        check::shape("buffers", tensor, shape)?;
        let is_dense = tensor.layout().span() == Some(shape.iter().product())
            && tensor.strides().is_sorted_by(|outer, inner| outer >= inner);
        if must_be_dense && !is_dense {
            return Err(check::wrong_shape("buffers", "a row-major tensor", tensor));
        }
        Ok(Matrices::of(tensor))
    };
    let rows = |tensor: &Tensor<'_>, dtype, cols: usize| {
        let stack = view(tensor, dtype, &[leading, &[cols]].concat(), true)?;
        let flat = Matrices { batch_stride: 0, row_stride: cols, ..stack };
        if !has_vectors(&flat, cols, ROW_PADDING) {
            return Err(check::wrong_shape("buffers", "rows aligned to 16 elements", tensor));
        }
        Ok(flat)
    };
    let quantized = |values, scales, cols: usize| -> Result<_> {
        let shape = [leading, &[cols.div_ceil(SCALE_BLOCK)]].concat();
        let scales = view(scales, DType::F32, &shape, false)?;
        Ok(Rows { format: RowFormat::Fp8, values: rows(values, DType::E4M3, cols)?, scales })
    };
    Ok(Workspace {
        chain: Chain::Unfused,
        row_tokens: 0,
        shared_buffers: 0,
        placement: Placement {
            rows: matrices * matrix_rows,
            matrix_rows: matrix_rows.max(1),
            alignment,
            least_rows: if is_stacked { alignment } else { 0 },
        },
        slot_rows: view(slot_rows, DType::I32, &[layer.tokens, layer.top_k], true)?.address,
        offsets: view(offsets, DType::I32, &[layer.experts + 1], true)?.address,
        gathered: quantized(x, x_scales, layer.hidden)?,
        projected: rows(projected, DType::BF16, 2 * layer.intermediate)?,
        activated: quantized(hidden, hidden_scales, layer.intermediate)?,
        results: rows(results, DType::BF16, layer.hidden)?,
    })
}
