//! Plans a product for the Blackwell path.

mod cost;
mod kernel;
mod maps;

pub use kernel::BlackwellKernel;
pub(super) use maps::set_maps;

use super::tiled::TiledPlan;
use super::tiled::locality::Locality;
use super::tiled::problem::Problem;
use super::tiled::tiling::{Cluster, Tiling};
use crate::device::Resources;

/// A tile always has 128 rows, one for each lane of tensor memory.
const WIDTHS: [u32; 9] = [16, 32, 64, 96, 128, 160, 192, 224, 256];

/// `SharedCols` is a pair of blocks that one instruction spans.
const CLUSTERS: [Cluster; 5] = [
    Cluster::Single,
    Cluster::SharedCols,
    Cluster::SplitK(2),
    Cluster::SplitK(4),
    Cluster::SplitK(8),
];

pub(super) fn tilings(_: &Problem) -> impl Iterator<Item = Tiling> {
    let shapes = WIDTHS.into_iter().flat_map(|cols| CLUSTERS.map(|cluster| (cols, cluster)));
    shapes.flat_map(|(cols, cluster)| {
        [false, true].map(|is_swapped| Tiling {
            is_swapped,
            warpgroups: 2,
            row_steps: 1,
            cols,
            cluster,
            is_compact: false,
            stages_whole_output: false,
            splits_tail: false,
            is_deep: false,
        })
    })
}

/// Rules out tilings that never win, which keeps the set of kernels small.
pub(super) fn is_plausible(problem: &Problem, tiling: &Tiling, _: &Resources) -> bool {
    let (a, b) = problem.with_longest_group().sides(tiling.is_swapped);
    let orientation_helps = !tiling.is_swapped
        || (b.len <= tiling.cols && b.len <= 128 && b.len < a.len)
        || (b.has_output_lines && !a.has_output_lines);
    let cluster_helps = match tiling.cluster {
        Cluster::SplitK(blocks) => problem.k_slices() >= 2 * blocks && tiling.cols <= 128,
        Cluster::SharedCols => a.len > tiling.rows() && tiling.cols >= 128,
        Cluster::Single | Cluster::SharedRows => true,
    };
    let narrowest = if b.is_k_major { 16 } else { 128 / problem.input.size() as u32 };
    let fits_cols = tiling.cols < 2 * b.len || tiling.cols == narrowest;
    let fills_lines = tiling.cols >= 64 || b.len <= tiling.cols;
    orientation_helps && cluster_helps && fits_cols && fills_lines
}

pub(super) fn plan(
    problem: &Problem,
    tiling: Tiling,
    resources: &Resources,
) -> Option<TiledPlan<BlackwellKernel>> {
    let kernel = BlackwellKernel::new(problem, tiling, resources)?;
    let (cluster_tiles, blocks) = problem.tiles_and_blocks(&tiling, resources)?;
    Some(TiledPlan {
        tiling,
        kernel,
        blocks,
        cluster_tiles,
        locality: Locality::new(problem, &tiling, blocks, resources),
        microseconds: cost::microseconds(problem, &kernel, resources),
    })
}
