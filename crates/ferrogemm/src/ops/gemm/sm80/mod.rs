//! Plans a product for the portable path.

mod kernel;

pub use kernel::PortableKernel;

use super::job::Product;
use super::tiled::TiledPlan;
use super::tiled::locality::Locality;
use super::tiled::parameters::Parameters;
use super::tiled::problem::{Problem, Schedule};
use super::tiled::tiling::{Cluster, Tiling};
use crate::device::Resources;
use crate::kernel::plain_map::PlainMap;
use crate::tensor::Matrices;

/// A tile in the terms of [`Tiling`], and how many warps lie side by side in it.
#[derive(Clone, Copy)]
struct Shape {
    warpgroups: u32,
    row_steps: u32,
    cols: u32,
    warps_across: u32,
}

const SHAPES: [Shape; 10] = [
    Shape::new(2, 1, 256, 4),
    Shape::new(2, 2, 128, 2),
    Shape::new(1, 2, 128, 2),
    Shape::new(2, 1, 128, 4),
    Shape::new(1, 2, 64, 2),
    Shape::new(1, 1, 128, 4),
    Shape::new(1, 1, 64, 2),
    Shape::new(1, 1, 32, 1),
    Shape::new(1, 1, 16, 1),
    Shape::new(1, 1, 8, 1),
];

impl Shape {
    const fn new(warpgroups: u32, row_steps: u32, cols: u32, warps_across: u32) -> Self {
        Self { warpgroups, row_steps, cols, warps_across }
    }

    fn tiling(self, is_swapped: bool) -> Tiling {
        Tiling {
            is_swapped,
            warpgroups: self.warpgroups,
            row_steps: self.row_steps,
            cols: self.cols,
            cluster: Cluster::Single,
            // Four warps alone would leave the tensor cores idle at every barrier.
            is_compact: self.warpgroups == 1,
            stages_whole_output: false,
            splits_tail: false,
            is_deep: false,
        }
    }
}

pub(super) fn tilings(_: &Problem) -> impl Iterator<Item = Tiling> {
    SHAPES.into_iter().flat_map(|shape| [false, true].map(|way| shape.tiling(way)))
}

/// Rules out tilings that never win, which keeps the set of kernels small.
pub(super) fn is_plausible(problem: &Problem, tiling: &Tiling, _: &Resources) -> bool {
    let (a, b) = problem.with_longest_group().sides(tiling.is_swapped);
    let orientation_helps = !tiling.is_swapped
        || (b.len <= 64 && b.len < a.len && b.len <= tiling.cols)
        || (b.has_output_lines && !a.has_output_lines);
    let fits_cols = tiling.cols < 2 * b.len.max(8) || (!b.is_k_major && tiling.cols == 64);
    let fills_lines = tiling.cols >= 64 || b.len <= tiling.cols || a.len <= 64;
    orientation_helps && tiling.rows() < a.len + 64 && fits_cols && fills_lines
}

pub(super) fn plan(
    problem: &Problem,
    tiling: Tiling,
    resources: &Resources,
) -> Option<TiledPlan<PortableKernel>> {
    let shape = SHAPES.iter().find(|shape| shape.tiling(tiling.is_swapped) == tiling)?;
    let kernel = PortableKernel::new(problem, tiling, shape.warps_across, resources)?;
    let tiles = problem.cluster_tiles(&tiling)?;
    let room = resources.sms * resources.blocks_per_sm(tiling.blocks_per_sm());
    // Groups may turn out to have many more tiles than expected.
    let blocks = if problem.schedule == Schedule::RowGroups { room } else { tiles.min(room) };
    Some(TiledPlan {
        tiling,
        kernel,
        blocks,
        cluster_tiles: tiles,
        locality: Locality::new(problem, &tiling, blocks, resources),
        microseconds: microseconds(problem, &kernel, resources),
    })
}

/// Each holds a [`PlainMap`] in place of a tensor map.
pub(super) fn set_maps(product: &Product, kernel: &PortableKernel, parameters: &mut Parameters) {
    let map = |values: &Matrices, len, is_k_major| match is_k_major {
        true => PlainMap::encode(values, len, product.k),
        false => PlainMap::encode(&values.transposed(), product.k, len),
    };
    parameters.a_map = map(&product.a.values, product.m, kernel.a_is_k_major);
    parameters.b_map = map(&product.b.values, product.n, kernel.b_is_k_major);
}

/// An estimate from the nominal rates of an A100's multiprocessor. It ranks tilings, and is fitted
/// to no measurement.
fn microseconds(problem: &Problem, kernel: &PortableKernel, resources: &Resources) -> f32 {
    const CYCLES_PER_MICROSECOND: f32 = 1400.0;
    const MEMORY_LATENCY: f32 = 900.0;
    const BARRIER: f32 = 60.0;
    /// Results whose sums over one stage take the tensor cores a cycle.
    const RESULTS_PER_CYCLE: f32 = 16.0;
    const L2_CYCLES_PER_LINE: f32 = 4.0;
    /// The part of the lesser limits that does not hide behind the greatest.
    const EXPOSED: f32 = 0.25;

    let tiling = &kernel.tiling;
    let (a, b) = problem.with_longest_group().sides(tiling.is_swapped);
    let (down, across) = (a.len.div_ceil(tiling.rows()), b.len.div_ceil(tiling.cols));
    let tiles = problem.batch as f32 * down as f32 * across as f32;
    let (rows, cols) = (a.len.min(tiling.rows()), b.len.min(tiling.cols));
    let warps = rows.div_ceil(kernel.warp_rows) * cols.div_ceil(kernel.warp_cols);

    // A multiprocessor has four tensor cores, and a warp uses one.
    let results = (warps.next_multiple_of(4) * kernel.warp_rows * kernel.warp_cols) as f32;
    let shared_lines = warps * (kernel.warp_rows + kernel.warp_cols) + tiling.rows() + tiling.cols;
    let limits = [
        results / RESULTS_PER_CYCLE,
        shared_lines as f32,
        (rows + cols) as f32 * L2_CYCLES_PER_LINE,
    ];
    let greatest = limits.into_iter().fold(0.0, f32::max);
    let busy = greatest + EXPOSED * (limits.iter().sum::<f32>() - greatest);
    let waiting = MEMORY_LATENCY / (kernel.stages - 1) as f32;

    let tiles_per_sm = (tiles / resources.sms as f32).ceil();
    let turns = (tiles_per_sm / tiling.blocks_per_sm() as f32).ceil();
    let stage = (tiles_per_sm * busy).max(turns * waiting) + turns * BARRIER;
    let stores = results * if kernel.stores_vectors { 0.05 } else { 0.25 };
    let cycles = problem.k_slices() as f32 * stage + turns * MEMORY_LATENCY + tiles_per_sm * stores;
    cycles / CYCLES_PER_MICROSECOND
}
