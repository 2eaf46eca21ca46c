//! The tensor maps of a Blackwell GEMM.

use super::BlackwellKernel;
use crate::Result;
use crate::cuda::queue::Queue;
use crate::cuda::tensor_map::TensorMap;
use crate::kernel::{LINE_BYTES, tma};
use crate::ops::gemm::job::Product;
use crate::ops::gemm::tiled::maps::{is_padded, output_map};
use crate::ops::gemm::tiled::parameters::Parameters;
use crate::ops::gemm::tiled::problem::{Problem, Side};
use crate::tensor::Matrices;

pub(crate) fn set_maps(
    queue: &Queue,
    product: &Product,
    problem: &Problem,
    kernel: &BlackwellKernel,
    parameters: &mut Parameters,
) -> Result<()> {
    let &Product { batch, m, n, k, .. } = product;
    let (a, b) = problem.sides(kernel.tiling.is_swapped);
    // Returns the map, and the bytes that its boxes count on a stage's barrier, without padding.
    let operand_map = |values: &Matrices, len: usize, side: Side, extent: u32, boxes: u32| {
        let lines = if side.is_k_major { extent.min(len as u32) } else { extent };
        let shape = [batch, len, k / values.dtype.values_per_element()];
        let is_padded = is_padded(values, problem.input);
        let map = match side.is_k_major {
            _ if k == 0 => TensorMap::default(),
            true if is_padded => tma::encode_padded_fp4(queue, values, shape, lines)?,
            true => tma::encode(queue, values, shape, lines / boxes, LINE_BYTES)?,
            false => {
                let square = LINE_BYTES / values.dtype.size() as u32;
                tma::encode(queue, &values.transposed(), [batch, k, len], square, LINE_BYTES)?
            }
        };
        Result::Ok((map, lines * LINE_BYTES / (1 + u32::from(is_padded))))
    };
    let b_boxes = if problem.is_gated { 2 * kernel.own_cols() / kernel.tiling.cols } else { 1 };
    let (a_map, a_bytes) = operand_map(&product.a.values, m, a, kernel.tiling.rows(), 1)?;
    let (b_map, b_bytes) = operand_map(&product.b.values, n, b, kernel.own_cols(), b_boxes)?;
    (parameters.a_map, parameters.b_map) = (a_map, b_map);
    parameters.out_map = output_map(queue, product, kernel.epilogue)?;
    parameters.stage_bytes = a_bytes + b_bytes;
    Ok(())
}
