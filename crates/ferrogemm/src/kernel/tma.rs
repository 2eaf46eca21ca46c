//! Which stacks of matrices TMA can address, and their tensor maps.

use crate::Result;
use crate::cuda::queue::Queue;
use crate::cuda::tensor_map::{Swizzle, TensorMap, TensorMapSpec};
use crate::tensor::Matrices;

const ALIGNMENT: usize = 16;
const STRIDE_LIMIT: usize = 1 << 40;

/// Whether a tensor map can describe `stack` with its columns as the contiguous axis.
pub(crate) fn is_addressable(stack: &Matrices, rows: usize, cols: usize) -> bool {
    let is_legal = |stride: usize| {
        let bytes = stride * stack.dtype.size();
        stride >= cols && bytes.is_multiple_of(ALIGNMENT) && bytes < STRIDE_LIMIT
    };
    stack.address.is_multiple_of(ALIGNMENT as u64)
        && (cols == 1 || stack.col_stride == 1)
        && (rows == 1 || is_legal(stack.row_stride))
        && (stack.batch_stride == 0 || is_legal(stack.batch_stride))
}

/// As [`is_addressable`], for stores, which are clipped in pieces of 16 bytes.
pub(crate) fn is_storable(stack: &Matrices, rows: usize, cols: usize) -> bool {
    is_addressable(stack, rows, cols) && (cols * stack.dtype.size()).is_multiple_of(ALIGNMENT)
}

/// As [`is_addressable`], for pairs of FP4 that TMA is to pad.
pub(crate) fn is_paddable(stack: &Matrices, rows: usize, cols: usize) -> bool {
    let steps = stack.address as usize | stack.row_stride | stack.batch_stride;
    is_addressable(stack, rows, cols) && steps.is_multiple_of(2 * ALIGNMENT)
}

/// The map of an addressable, non-empty stack, for swizzled boxes of `box_rows` by `box_row_bytes`.
pub(crate) fn encode(
    queue: &Queue,
    stack: &Matrices,
    shape: [usize; 3],
    box_rows: u32,
    box_row_bytes: u32,
) -> Result<TensorMap> {
    queue.gpu.tensor_map(&spec(stack, shape, box_rows, box_row_bytes))
}

/// The map of a paddable stack whose rows are whole boxes of 128 values.
pub(crate) fn encode_padded_fp4(
    queue: &Queue,
    stack: &Matrices,
    shape: [usize; 3],
    box_rows: u32,
) -> Result<TensorMap> {
    let mut spec =
        TensorMapSpec { swizzle: Swizzle::PaddedFp4, ..spec(stack, shape, box_rows, 128) };
    spec.sizes[0] *= 2;
    queue.gpu.tensor_map(&spec)
}

fn spec(
    stack: &Matrices,
    [batch, rows, cols]: [usize; 3],
    box_rows: u32,
    box_row_bytes: u32,
) -> TensorMapSpec {
    let size = stack.dtype.size();
    // An axis of length one is never stepped along, but still needs a legal stride.
    let step = |stride: usize| {
        (if stride == 0 { cols } else { stride } * size).next_multiple_of(ALIGNMENT) as u64
    };
    let batch = if stack.batch_stride == 0 { 1 } else { batch };
    TensorMapSpec {
        address: stack.address,
        dtype: stack.dtype,
        rank: 3,
        sizes: [cols as u64, rows as u64, batch as u64, 0, 0],
        strides: [step(stack.row_stride), step(stack.batch_stride), 0, 0],
        box_sizes: [box_row_bytes / size as u32, box_rows, 1, 0, 0],
        swizzle: Swizzle::for_row_bytes(box_row_bytes),
        l2_fill_bytes: 256,
    }
}
