//! What uneven routing costs a tiling. The fitted model cannot say, since its groups are even.

use crate::ops::gemm::tiled::problem::{Problem, Schedule};
use crate::ops::gemm::tiled::tiling::{Cluster, Tiling};

/// Plans allow for an expert with this many times the mean.
const BUSIEST: u32 = 8;
/// From this mean on, the tensor cores set the pace, and spare rows are no longer free.
const MANY_ROWS: u32 = 160;
/// Fewer weights are gone within a few waves, and mostly stay in L2.
const MANY_BYTES: u64 = 64 << 20;

/// A group's second tile fetches its weights again.
const SPLIT_GROUPS: f32 = 1.08;
/// Blocks that share their columns wait for each other, whatever their share of a short group.
const UNEVEN_PAIRS: f32 = 1.04;
const SHORT_GROUP: u32 = 512;

/// The rows of a group that one tile should hold, or zero.
pub(super) fn rows_to_span(problem: &Problem) -> u32 {
    let weights = [problem.batch, problem.b.len, problem.k, problem.input.size() as u32];
    let bytes = weights.into_iter().map(u64::from).fold(1, u64::saturating_mul);
    let is_bound_by_memory = problem.a.len < MANY_ROWS && bytes >= MANY_BYTES;
    let tallest = if problem.is_gated { 128 } else { 192 };
    match problem.schedule {
        Schedule::RowGroups if is_bound_by_memory => (BUSIEST * problem.a.len).min(tallest),
        _ => 0,
    }
}

/// A factor on the time that even groups would take.
pub(super) fn slowdown(problem: &Problem, tiling: &Tiling) -> f32 {
    let held = if tiling.is_swapped { tiling.cols } else { tiling.rows() };
    let has_short_groups = problem.schedule == Schedule::RowGroups && problem.a.len < SHORT_GROUP;
    let is_uneven_pair = has_short_groups && tiling.cluster == Cluster::SharedCols;
    let of_split = if held < rows_to_span(problem) { SPLIT_GROUPS } else { 1.0 };
    of_split * if is_uneven_pair { UNEVEN_PAIRS } else { 1.0 }
}
