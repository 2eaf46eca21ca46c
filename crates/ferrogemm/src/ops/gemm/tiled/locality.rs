//! How a launch treats the L2 cache: its order of tiles, what it prefetches and what it lets go.

use super::problem::{Addend, Problem, Schedule};
use super::tiling::Tiling;
use crate::device::Resources;
use crate::kernel::LINE_BYTES;
use crate::ops::gemm::feed::Feed;

/// About what memory delivers to each multiprocessor in the gap between two kernels. More than
/// this holds up the first real loads, and made small products up to 30% slower.
const PREFETCH_BYTES_PER_SM: u32 = 28 << 10;
/// What it delivers besides while the first tokens are quantized.
const QUANTIZING_BYTES_PER_SM: u32 = 12 << 10;
/// Tiles in flight then cover a roughly square part of the output, however long K is.
const LOWEST_BAND: u64 = 2048;
/// Weights are marked evict-first only while the rest is at most this fraction of L2. More would
/// leave them so little room that lines are gone before their turn, and come from memory twice.
const KEPT_SHARE: u64 = 8;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct OperandReuse {
    pub is_read_once: bool,
    /// Stages to fetch into L2 before the previous kernel has finished.
    pub prefetch_stages: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Locality {
    /// The operands along the tile's rows and columns.
    pub a: OperandReuse,
    pub b: OperandReuse,
    /// Cluster tiles down one band of the tile order.
    pub band_height: u32,
}

impl Locality {
    pub fn new(problem: &Problem, tiling: &Tiling, blocks: u32, resources: &Resources) -> Self {
        let (a, b) = problem.with_longest_group().sides(tiling.is_swapped);
        let (cluster_rows, cluster_cols) = tiling.cluster_extent();
        let l2_bytes = u64::from(resources.l2_bytes);

        // The larger operand is taken to be the weights, which come from memory.
        let quantizes = matches!(problem.feed, Some(Feed::Quantize(_)));
        let for_each_sm = PREFETCH_BYTES_PER_SM + u32::from(quantizes) * QUANTIZING_BYTES_PER_SM;
        let prefetch_bytes = for_each_sm * resources.sms / blocks.max(resources.sms);
        let [_, weight_bytes] = problem.slice_bytes();
        let stage_bytes = weight_bytes * tiling.slices();
        let weights = |lines: u32, is_read_once| OperandReuse {
            is_read_once,
            prefetch_stages: (prefetch_bytes / stage_bytes + lines / 2) / lines,
        };
        let rows_are_weights =
            if problem.has_four_bit_weights() { tiling.is_swapped } else { a.len > b.len };
        let (a_reuse, b_reuse) = if problem.schedule == Schedule::RowGroups {
            // The kernel knows which groups have one tile.
            let is_read_once = bytes_beside_weights(problem) <= l2_bytes / KEPT_SHARE;
            match tiling.is_swapped {
                true => (weights(tiling.rows().min(a.len), is_read_once), OperandReuse::default()),
                false => (OperandReuse::default(), weights(tiling.cols.min(b.len), is_read_once)),
            }
        } else if rows_are_weights {
            (weights(tiling.rows().min(a.len), b.len <= cluster_cols), OperandReuse::default())
        } else {
            (OperandReuse::default(), weights(tiling.cols.min(b.len), a.len <= cluster_rows))
        };

        // A band's rows stay in L2, in both of its halves, while the columns stream past once.
        let line_bytes = if tiling.is_swapped { weight_bytes } else { LINE_BYTES };
        let row_bytes = u64::from(problem.k_slices().max(1)) * u64::from(line_bytes);
        // An output that is read and written takes that room.
        let room = if problem.addend == Addend::Output { 0 } else { l2_bytes / 6 };
        let band_rows = (room / row_bytes).max(LOWEST_BAND) as u32;
        // A group may have many more rows than expected.
        let is_open = problem.schedule == Schedule::RowGroups && !tiling.is_swapped;
        let most_rows = if is_open { u32::MAX } else { a.len };
        // The kernel counts a band's tiles in 32 bits.
        let highest = u32::MAX / b.len.div_ceil(cluster_cols).max(1);
        let band_height = match problem.window_rows(tiling) {
            Some(window) => band_rows / window,
            // One column of tiles has the same order in a single band, which spares the kernel a division.
            None if b.len <= cluster_cols && problem.schedule != Schedule::RowGroups => {
                a.len.div_ceil(cluster_rows)
            }
            None => band_rows.min(most_rows).div_ceil(cluster_rows),
        };
        Self { a: a_reuse, b: b_reuse, band_height: band_height.min(highest) }
    }
}

/// The rows of all groups, and their results.
fn bytes_beside_weights(problem: &Problem) -> u64 {
    let row = u64::from(problem.k) * problem.input.size() as u64
        + u64::from(problem.b.len) * problem.output.size() as u64;
    row.saturating_mul(u64::from(problem.batch) * u64::from(problem.a.len))
}
