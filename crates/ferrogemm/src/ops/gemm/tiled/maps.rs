//! The tensor maps of one launch.

use super::epilogue::{Epilogue, WARP_ROWS};
use crate::cuda::queue::Queue;
use crate::cuda::tensor_map::TensorMap;
use crate::kernel::tma;
use crate::ops::gemm::job::Product;
use crate::tensor::Matrices;
use crate::{DType, Result};

pub(crate) fn output_map(
    queue: &Queue,
    product: &Product,
    epilogue: Epilogue,
) -> Result<TensorMap> {
    let &Product { batch, m, n, .. } = product;
    match epilogue.chunk_row_bytes() {
        0 => Ok(TensorMap::default()),
        row_bytes => tma::encode(queue, &product.out, [batch, m, n], WARP_ROWS, row_bytes),
    }
}

/// Whether these are FP4 values that take a byte each in shared memory.
pub(crate) fn is_padded(values: &Matrices, input: DType) -> bool {
    values.dtype == DType::E2M1x2 && input != DType::E2M1x2
}
