//! Where uneven routing, or a wrong hint, hurts a tiling that suits groups of the expected size.

use crate::ops::gemm::tiled::problem::{Problem, Schedule};
use crate::ops::gemm::tiled::tiling::{Cluster, Tiling};

/// Plans allow for an expert with this many times the mean.
const BUSIEST: u32 = 8;
/// From this mean on, the tensor cores set the pace, and spare rows are no longer free.
pub(super) const MANY_ROWS: u32 = 160;
/// Fewer weights are gone within a few waves, and mostly stay in L2.
const MANY_BYTES: u64 = 64 << 20;

/// Plans allow for a hint that is this many times too large.
const OVERRATED: u32 = 4;
/// The most rows that one cluster can hold.
const TALLEST_PAIR: u32 = 256;

const SHORT_GROUP: u32 = 512;
const SWAPPED_ROWS: f32 = 64.0;

fn weight_bytes(problem: &Problem) -> u64 {
    let sizes = [problem.batch, problem.b.len, problem.k, problem.input.size() as u32];
    sizes.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

/// The rows of a group that one tile should hold, or zero.
pub(super) fn rows_to_span(problem: &Problem) -> u32 {
    let is_bound_by_memory = problem.a.len < MANY_ROWS && weight_bytes(problem) >= MANY_BYTES;
    let tallest = if problem.is_gated { 128 } else { 192 };
    match problem.schedule {
        Schedule::RowGroups if is_bound_by_memory => (BUSIEST * problem.a.len).min(tallest),
        _ => 0,
    }
}

/// Each is from zero to one, and the cost model has a price for it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Exposure {
    /// The share of a busy expert's rows that take further tiles, which fetch its weights again.
    pub split_groups: f32,
    /// Blocks that share their columns wait for each other, whatever their share of a short group.
    pub uneven_pairs: f32,
    /// A swapped tile multiplies all its columns however few are live, and stores them slowly.
    pub swapped: f32,
    /// A tile that reads many rows for few weights crowds L2 when the rows are more than expected.
    pub narrow: f32,
    /// If the hint is too large, memory sets the pace, and a taller cluster would read the weights once.
    pub overrated: f32,
}

impl Exposure {
    pub fn of(problem: &Problem, tiling: &Tiling) -> Self {
        if problem.schedule != Schedule::RowGroups {
            return Self::default();
        }
        let held = if tiling.is_swapped { tiling.cols } else { tiling.rows() };
        let span = rows_to_span(problem).min(problem.window_rows(tiling).unwrap_or(u32::MAX));
        let is_uneven_pair = problem.a.len < SHORT_GROUP && tiling.cluster == Cluster::SharedCols;
        let may_fit_a_pair = problem.is_masked
            && (SHORT_GROUP..=OVERRATED * TALLEST_PAIR).contains(&problem.a.len)
            && weight_bytes(problem) >= u64::from(OVERRATED) * MANY_BYTES;
        Self {
            overrated: (may_fit_a_pair && tiling.tokens_of_cluster() < TALLEST_PAIR).into(),
            split_groups: span.saturating_sub(held) as f32 / span.max(1) as f32,
            uneven_pairs: is_uneven_pair.into(),
            narrow: if span > 0 && !tiling.is_swapped {
                1.0 - (tiling.cols as f32 / 128.0).min(1.0)
            } else {
                0.0
            },
            swapped: if tiling.is_swapped && !problem.has_four_bit_weights() {
                (problem.a.len as f32 / SWAPPED_ROWS).min(1.0)
            } else {
                0.0
            },
        }
    }
}
