//! What the portable kernels have in place of a tensor map.

use crate::cuda::tensor_map::TensorMap;
use crate::jit::{KernelField, kernel_struct};
use crate::tensor::Matrices;

kernel_struct! {
    /// A stack of matrices whose rows are contiguous and start on multiples of 16 bytes.
    pub(crate) struct PlainMap {
        address: u64,
        row_bytes: u64,
        batch_bytes: u64,
        rows: u32,
        cols: u32,
    }
}

impl PlainMap {
    /// Describes a stack that a tensor map could, in the bytes that one would take.
    pub fn encode(stack: &Matrices, rows: usize, cols: usize) -> TensorMap {
        // An axis of length one may have any stride, but addresses along it must stay aligned.
        let bytes = |stride: usize| (stride * stack.dtype.size()).next_multiple_of(16) as u64;
        let plain = Self {
            address: stack.address,
            row_bytes: bytes(stack.row_stride),
            batch_bytes: bytes(stack.batch_stride),
            rows: rows as u32,
            cols: cols as u32,
        };
        let mut map = TensorMap::default();
        plain.write(&mut map.0);
        map
    }
}
