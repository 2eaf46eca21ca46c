//! Plans a product for the Hopper path.

mod cost;
mod four_bit;
mod kernel;
mod maps;
mod skew;
mod source;
mod turns;
mod workload;

pub use cost::CostModel;
pub use kernel::HopperKernel;
pub(super) use maps::set_maps;
pub(super) use turns::{next_kernel_lead, set_turns};
pub use workload::Workload;

use super::feed::{Feed, MOST_QUANTIZED_TOKENS};
use super::tiled::TiledPlan;
use super::tiled::locality::Locality;
use super::tiled::problem::{Problem, Side};
use super::tiled::tiling::{Cluster, Tiling};
use crate::device::Resources;

/// Warpgroups, slabs for each, and the tile widths that go with them.
type Family = (u32, u32, &'static [u32]);

const PROMOTED: &[Family] = &[
    (1, 1, &[8, 16, 32, 48, 64, 80, 96, 112, 128, 192, 256]),
    (2, 1, &[8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256]),
    (3, 1, &[8, 16, 32, 64, 96, 112, 128]),
    (2, 2, &[80, 96, 112]),
];

const UNPROMOTED: &[Family] = &[
    (1, 1, &[8, 16, 32, 48, 64, 96, 112, 128, 192, 256]),
    (2, 1, &[8, 16, 32, 48, 64, 96, 128, 144, 176, 192, 224, 256]),
    (3, 1, &[8, 16, 32, 64, 128, 192]),
    (2, 2, &[96, 128, 144, 160, 176, 192]),
];

const W4A8: &[Family] = &[
    (1, 1, &[8, 16, 32, 64]),
    (2, 1, &[8, 16, 32, 64, 96, 128]),
    (3, 1, &[8, 16, 32, 64, 80, 96]),
    (2, 2, &[128]),
];

const W4A16: &[Family] = &[
    (1, 1, &[8, 16, 32, 64, 128]),
    (2, 1, &[8, 16, 32, 48, 64, 96, 128, 160, 192, 256]),
    (3, 1, &[16, 32, 64, 96, 128, 160, 192]),
];

const CLUSTERS: &[Cluster] = &[
    Cluster::Single,
    Cluster::SharedRows,
    Cluster::SharedCols,
    Cluster::SplitK(2),
    Cluster::SplitK(3),
    Cluster::SplitK(4),
    Cluster::SplitK(6),
    Cluster::SplitK(8),
];

/// Every tiling for the problem's input type, whether or not it suits the problem.
pub(super) fn tilings(problem: &Problem) -> impl Iterator<Item = Tiling> + use<> {
    let families = match (problem.has_four_bit_weights(), problem.is_promoted) {
        (true, true) => W4A8,
        (true, false) => W4A16,
        (false, true) => PROMOTED,
        (false, false) => UNPROMOTED,
    };
    let shapes = families.iter().flat_map(|&(warpgroups, row_steps, widths)| {
        widths.iter().map(move |&cols| (warpgroups, row_steps, cols))
    });
    let flag_sets = if problem.has_four_bit_weights() { 32 } else { 16 };
    shapes.flat_map(move |(warpgroups, row_steps, cols)| {
        CLUSTERS.iter().flat_map(move |&cluster| {
            (0..flag_sets).map(move |flags| Tiling {
                is_swapped: flags & 1 != 0,
                warpgroups,
                row_steps,
                cols,
                cluster,
                is_compact: flags & 2 != 0,
                stages_whole_output: flags & 4 != 0,
                splits_tail: flags & 8 != 0,
                is_deep: flags & 16 != 0,
            })
        })
    })
}

/// Rules out tilings that never win, which keeps planning quick and the set of kernels small.
pub(super) fn is_plausible(problem: &Problem, tiling: &Tiling, resources: &Resources) -> bool {
    let (likely, span) = (problem.with_longest_group(), skew::rows_to_span(problem));
    let busiest = Problem { a: Side { len: span, ..likely.a }, ..likely };
    let fills_windows = problem
        .window_rows(tiling)
        .is_none_or(|rows| rows % tiling.tokens_of_cluster() == 0 && tiling.warpgroups < 3);
    (!tiling.splits_tail || turns::tail_may_pay(problem, tiling, resources))
        && fills_windows
        && !(tiling.is_compact && problem.may_crowd)
        && !four_bit::never_wins(problem, tiling, resources)
        && (suits(&likely, tiling) || (span > likely.a.len && suits(&busiest, tiling)))
}

fn suits(problem: &Problem, tiling: &Tiling) -> bool {
    let (a, b) = problem.sides(tiling.is_swapped);
    let is_thin = a.len.min(b.len) <= 128;
    let orientation_helps = match tiling.is_swapped {
        true if problem.feed.is_some() || problem.has_four_bit_weights() => true,
        true => (b.len <= 128 && b.len < a.len) || (b.has_output_lines && !a.has_output_lines),
        false => !problem.has_four_bit_weights() || a.len > 128,
    };
    let cluster_helps = match tiling.cluster {
        Cluster::Single => true,
        Cluster::SharedRows => b.len > tiling.cols && a.len > 64 && !tiling.is_compact,
        Cluster::SharedCols => {
            a.len > tiling.rows() && b.len > 32 && tiling.cols > 32 && !tiling.is_compact
        }
        Cluster::SplitK(blocks) => problem.k_slices() >= 2 * blocks && tiling.cols <= 128,
    };
    let fits_rows = tiling.rows() < a.len + 64;
    let fits_cols = tiling.cols < 2 * b.len.max(8) || (!b.is_k_major && tiling.cols == 64);
    let is_widest_quantizing = problem.feed.and_then(Feed::token_type).is_some()
        && tiling.cols as usize == MOST_QUANTIZED_TOKENS;
    let fills_lines = tiling.cols >= 32
        || is_widest_quantizing
        || b.len <= tiling.cols
        || (is_thin && !tiling.is_swapped && tiling.cols >= 16);
    // Four-bit weights have few unswapped tiles, or none, to take many tokens instead.
    let is_wide_for_fp4 = problem.has_four_bit_weights() && tiling.cols >= 64;
    let one_pass = !(tiling.is_swapped && is_thin)
        || 2 * tiling.cols >= b.len
        || is_widest_quantizing
        || is_wide_for_fp4;
    // With block scales along the columns, a wide tile always beats a tall one.
    let height_helps = tiling.row_steps == 1
        || !problem.is_promoted
        || problem.has_four_bit_weights()
        || (b.has_row_scales && !b.scales_tile);
    // Narrow tiles read their rows more often, and only serve to occupy every multiprocessor.
    let is_large = !is_thin && u64::from(a.len) * u64::from(b.len) > 1 << 22;
    orientation_helps
        && (tiling.cols >= 96 || !is_large || is_wide_for_fp4)
        && height_helps
        && cluster_helps
        && fits_rows
        && fits_cols
        && fills_lines
        && one_pass
        && ((is_thin && tiling.warpgroups < 3) || !tiling.is_compact)
}

pub(super) fn plan(
    problem: &Problem,
    tiling: Tiling,
    resources: &Resources,
) -> Option<TiledPlan<HopperKernel>> {
    let (cluster_tiles, blocks) = problem.tiles_and_blocks(&tiling, resources)?;
    let kernel = HopperKernel::new(problem, tiling, resources)?;
    let locality = Locality::new(problem, &tiling, blocks, resources);
    let microseconds =
        CostModel::FITTED.microseconds(&Workload::new(problem, kernel, &locality, resources));
    Some(TiledPlan { tiling, kernel, blocks, cluster_tiles, locality, microseconds })
}
