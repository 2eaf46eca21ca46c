//! The tensor maps of a Hopper GEMM.

use super::HopperKernel;
use crate::Result;
use crate::cuda::queue::Queue;
use crate::kernel::{LINE_BYTES, tma};
use crate::ops::gemm::job::Product;
use crate::ops::gemm::tiled::maps::output_map;
use crate::ops::gemm::tiled::parameters::{EarlyPrefetch, Parameters};
use crate::ops::gemm::tiled::problem::{Problem, Schedule};

pub(crate) fn set_maps(
    queue: &Queue,
    product: &Product,
    problem: &Problem,
    kernel: &HopperKernel,
    parameters: &mut Parameters,
) -> Result<()> {
    let (tiling, &Product { batch, m, n, k, .. }) = (&kernel.tiling, product);
    let Parameters {
        a_map,
        b_map,
        a_edge_map,
        b_edge_map,
        a,
        b,
        out_map,
        stage_bytes,
        early_prefetch,
        ..
    } = parameters;
    *out_map = output_map(queue, product, kernel.epilogue)?;
    if k == 0 {
        return Ok(());
    }
    for (is_b, values, len, map, edge_map, hints) in [
        (false, &product.a.values, m, a_map, a_edge_map, a),
        (true, &product.b.values, n, b_map, b_edge_map, b),
    ] {
        let (extent, is_k_major, sharing) = kernel.operand(is_b);
        if problem.feed.is_some() && is_b == tiling.is_swapped {
            continue;
        }
        let (cols, line_bytes) = (k / values.dtype.values_per_element(), kernel.line_bytes(is_b));
        if hints.prefetch_stages > 0
            && is_k_major
            && problem.schedule != Schedule::KGroups
            && !problem.is_gated
        {
            *early_prefetch = EarlyPrefetch {
                values: (*values).into(),
                k_bytes: (cols * values.dtype.size()) as u32,
                stages: std::mem::take(&mut hints.prefetch_stages),
                is_a: (!is_b).into(),
            };
        }
        let sharers = 1 + u32::from(tiling.cluster == sharing);
        if !is_k_major {
            let (transposed, shape) = (&values.transposed(), [batch, k, len]);
            *map = tma::encode(queue, transposed, shape, 64 / sharers, LINE_BYTES)?;
            *stage_bytes += extent * LINE_BYTES;
            continue;
        }
        let boxes = if is_b && problem.is_gated { 2 } else { 1 };
        let box_lines = (extent / boxes / sharers).min(len as u32);
        let encode = |lines| tma::encode(queue, values, [batch, len, cols], lines, line_bytes);
        *map = encode(box_lines)?;
        *stage_bytes += boxes * sharers * box_lines * line_bytes * kernel.lines(is_b);
        // The last tile gets a shorter box: TMA takes five times as long to fill a line past the
        // end with zeros as to fetch one.
        let edge_lines = match problem.schedule {
            _ if boxes > 1 => continue,
            // Groups of K have maps of their own.
            Schedule::KGroups => continue,
            // A group may end anywhere.
            Schedule::RowGroups if is_b == tiling.is_swapped => match kernel.piece_lines() {
                0 => box_lines / 2,
                lines => lines.min(box_lines),
            },
            Schedule::Dense | Schedule::RowGroups => len as u32 % box_lines,
        };
        (hints.box_lines, hints.edge_lines) = (box_lines as i32, edge_lines as i32);
        if edge_lines > 0 {
            *edge_map = encode(edge_lines)?;
        }
    }
    Ok(())
}
