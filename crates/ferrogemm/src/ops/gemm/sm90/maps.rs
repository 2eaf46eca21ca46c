//! The tensor maps of a Hopper GEMM.

use super::HopperKernel;
use crate::Result;
use crate::cuda::queue::Queue;
use crate::kernel::{LINE_BYTES, tma};
use crate::ops::gemm::job::Product;
use crate::ops::gemm::tiled::maps::{Edge, Maps, output_map};
use crate::ops::gemm::tiled::problem::{Problem, Schedule};
use crate::ops::gemm::tiled::tiling::Cluster;
use crate::tensor::Matrices;

pub(crate) fn maps(
    queue: &Queue,
    product: &Product,
    problem: &Problem,
    kernel: &HopperKernel,
) -> Result<Maps> {
    let (tiling, &Product { batch, m, n, k, .. }) = (&kernel.tiling, product);

    // Returns the maps, and the bytes that they bring to a stage of a whole tile.
    let operand = |values: &Matrices, len: usize, is_b: bool| -> Result<_> {
        let (extent, is_k_major, sharing) = match is_b {
            false => (tiling.rows(), kernel.a_is_k_major, Cluster::SharedRows),
            true => (tiling.cols, kernel.b_is_k_major, Cluster::SharedCols),
        };
        let sharers = 1 + u32::from(tiling.cluster == sharing);
        if k == 0 {
            return Ok(Default::default());
        } else if !is_k_major {
            let (transposed, shape) = (&values.transposed(), [batch, k, len]);
            let map = tma::encode(queue, transposed, shape, 64 / sharers, LINE_BYTES)?;
            return Ok((map, Edge::default(), extent * LINE_BYTES));
        }
        let boxes = if is_b && problem.is_gated { 2 } else { 1 };
        let box_lines = (extent / boxes / sharers).min(len as u32);
        let encode = |lines| tma::encode(queue, values, [batch, len, k], lines, LINE_BYTES);
        let lines = match problem.schedule {
            _ if boxes > 1 => None,
            // Groups of K have maps of their own.
            Schedule::KGroups => None,
            // A group may end anywhere.
            Schedule::RowGroups if is_b == tiling.is_swapped => Some(box_lines / 2),
            Schedule::Dense | Schedule::RowGroups => Some(len as u32 % box_lines),
        };
        let edge = match lines {
            None => Edge::default(),
            Some(0) => Edge { box_lines, ..Edge::default() },
            Some(lines) => Edge { map: encode(lines)?, box_lines, lines },
        };
        Ok((encode(box_lines)?, edge, boxes * sharers * box_lines * LINE_BYTES))
    };
    let (a_map, a_edge, a_bytes) = operand(&product.a.values, m, false)?;
    let (b_map, b_edge, b_bytes) = operand(&product.b.values, n, true)?;
    let out_map = output_map(queue, product, kernel.epilogue)?;
    Ok(Maps { a_map, b_map, edges: [a_edge, b_edge], out_map, stage_bytes: a_bytes + b_bytes })
}
