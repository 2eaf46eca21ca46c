//! How a kernel is told where a stack of matrices lies.

use crate::jit::kernel_struct;
use crate::tensor::Matrices;

kernel_struct! {
    pub(crate) struct Strided {
        address: u64,
        batch_bytes: u64,
        row_bytes: u64,
        col_bytes: u64,
    }
}

impl From<Matrices> for Strided {
    fn from(stack: Matrices) -> Self {
        let bytes = |stride: usize| (stride * stack.dtype.size()) as u64;
        Self {
            address: stack.address,
            batch_bytes: bytes(stack.batch_stride),
            row_bytes: bytes(stack.row_stride),
            col_bytes: bytes(stack.col_stride),
        }
    }
}
