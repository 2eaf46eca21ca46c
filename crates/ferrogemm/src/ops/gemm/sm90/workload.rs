//! Counts what a plan has to do, for the cost model to price.

use super::kernel::HopperKernel;
use super::skew::Exposure;
use super::turns;
use crate::device::Resources;
use crate::kernel::LINE_BYTES;
use crate::ops::gemm::tiled::epilogue::Epilogue;
use crate::ops::gemm::tiled::locality::Locality;
use crate::ops::gemm::tiled::problem::{Addend, Problem, Schedule};
use crate::ops::gemm::tiled::tiling::{Cluster, SLAB_ROWS, Tiling, usable_sms};

/// Sizes, relative to the expected one, that stand for the spread of real groups.
const GROUP_SIZES: &[f32] = &[0.78, 0.93, 1.08, 1.23];

/// Half of all last waves are too full to cut, and the others are cut in two or more.
const MEAN_TAIL_PARTS: f32 = 1.45;

/// The work of one launch. "Tile" means one block's turn, so a share of K counts as one.
/// A deep stage counts as two.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub(super) kernel: HopperKernel,
    pub(super) sms: f32,
    pub(super) tiles: f32,
    /// Tiles that the busiest multiprocessor takes, and that the busiest block does.
    pub(super) tiles_per_sm: f32,
    pub(super) turns: f32,
    /// The parts of K that the last wave's tiles are cut into.
    pub(super) tail_parts: f32,
    pub(super) stages_per_tile: f32,
    /// Live slabs of a tile: over all tiles, and over those of the busiest block.
    pub(super) mean_slabs: f32,
    pub(super) critical_slabs: f32,
    /// The columns that such a tile multiplies.
    pub(super) cols: f32,
    /// Whether the tiles are those of typical groups, and the real ones may differ.
    pub(super) is_guess: bool,
    pub(super) reads_weights_once: bool,
    pub(super) has_warm_rows: bool,
    pub(super) exposure: Exposure,
    /// Bytes that a stage receives, and the part of them that its own block fetches.
    pub(super) stage_bytes: f32,
    pub(super) fetched_bytes: f32,
    /// The part of the latter that belongs to the larger operand.
    pub(super) cold_bytes: f32,
    /// Time to read the operands once, and to move the output, at the memory's peak rate.
    pub(super) read_microseconds: f32,
    pub(super) write_microseconds: f32,
}

impl Workload {
    pub(crate) fn new(
        problem: &Problem,
        kernel: HopperKernel,
        locality: &Locality,
        resources: &Resources,
    ) -> Self {
        let tiling = kernel.tiling;
        let is_guess = problem.schedule == Schedule::RowGroups;
        let sizes = if is_guess { GROUP_SIZES } else { &[1.0] };
        let (cluster_rows, cluster_cols) = tiling.cluster_extent();
        let (mut tiles, mut slabs, mut most_slabs) = (0.0, 0.0, 0.0_f32);
        let (mut mean_cols, mut most_cols) = (0.0, 0.0_f32);
        for size in sizes {
            let mut sized = *problem;
            sized.a.len = ((problem.a.len as f32 * size).round() as u32).max(1);
            let (a, b) = sized.sides(tiling.is_swapped);
            let matrices = problem.batch as f32 / sizes.len() as f32;
            let count = |down: u32, across: u32, each: u32| {
                matrices * down as f32 * across as f32 * each as f32
            };
            tiles += count(
                a.len.div_ceil(cluster_rows),
                b.len.div_ceil(cluster_cols),
                tiling.cluster.size(),
            ) * straddling(&sized, &tiling);
            slabs += count(
                a.len.div_ceil(SLAB_ROWS),
                b.len.div_ceil(tiling.cols),
                tiling.cluster.k_splits(),
            );
            let multiplied = match kernel.has_four_bit_rows() {
                true => b.len.next_multiple_of(kernel.width_step()),
                false => b.len.next_multiple_of(tiling.cols),
            };
            mean_cols +=
                multiplied as f32 / b.len.div_ceil(tiling.cols) as f32 / sizes.len() as f32;
            most_cols = most_cols.max(multiplied.min(tiling.cols) as f32);
            most_slabs = most_slabs.max(a.len.min(tiling.rows()).div_ceil(SLAB_ROWS) as f32);
        }

        let sms = resources.sms as f32;
        let usable = usable_sms(resources.sms, tiling.cluster.size()) as f32;
        let blocks = usable * resources.blocks_per_sm(tiling.blocks_per_sm()) as f32;
        let tail_parts = match tiling.splits_tail {
            true if is_guess => MEAN_TAIL_PARTS,
            true => turns::tail_parts(problem, &tiling, resources) as f32,
            false => 1.0,
        };
        let share = |takers: f32| {
            let whole = if is_guess && tiles > takers {
                tiles / takers + 0.5
            } else {
                (tiles / takers).ceil()
            };
            (whole - 1.0 + 1.0 / tail_parts).max(tiles / takers)
        };
        let (turns, tiles_per_sm) = (share(blocks), share(usable));
        let mean_slabs = slabs / tiles;

        let (a, b) = problem.sides(tiling.is_swapped);
        let lines = |len: u32, extent: u32| if is_guess { extent } else { len.min(extent) };
        let a_bytes = lines(a.len, tiling.rows()) * kernel.slice_bytes[0];
        let b_bytes = match kernel.has_four_bit_rows() {
            true => mean_cols as u32,
            false => lines(b.len, tiling.cols),
        } * kernel.slice_bytes[1];
        let fetched =
            |bytes: u32, sharing| if tiling.cluster == sharing { bytes / 2 } else { bytes };
        let (a_fetched, b_fetched) =
            (fetched(a_bytes, Cluster::SharedRows), fetched(b_bytes, Cluster::SharedCols));
        let value_bytes = |is_b| match kernel.slice_bytes[usize::from(is_b)] < LINE_BYTES {
            true => 0.5,
            false => problem.input.size() as f32,
        };
        let at_peak =
            |bytes: f32| problem.batch as f32 * bytes / (1e3 * resources.memory_gb_per_s as f32);
        let output_passes = if problem.addend == Addend::None { 1 } else { 2 };
        Self {
            kernel,
            sms,
            tiles,
            tiles_per_sm,
            tail_parts,
            turns,
            stages_per_tile: problem
                .k_slices()
                .div_ceil(tiling.cluster.k_splits())
                .next_multiple_of(tiling.slices()) as f32,
            mean_slabs,
            critical_slabs: mean_slabs
                + (most_slabs - mean_slabs) / if is_guess { 1.0 } else { turns },
            cols: if is_guess { mean_cols } else { mean_cols + (most_cols - mean_cols) / turns },
            is_guess,
            reads_weights_once: match is_guess {
                true => problem.with_longest_group().a.len <= tiling.tokens_of_cluster(),
                false => locality.a.is_read_once || locality.b.is_read_once,
            },
            has_warm_rows: problem.schedule == Schedule::Dense && a.len < b.len,
            exposure: Exposure::of(problem, &tiling),
            stage_bytes: (a_bytes + b_bytes) as f32,
            fetched_bytes: (a_fetched + b_fetched) as f32,
            cold_bytes: if a.len > b.len { a_fetched } else { b_fetched } as f32,
            read_microseconds: at_peak(
                (a.len as f32 * value_bytes(false) + b.len as f32 * value_bytes(true))
                    * problem.k as f32,
            ),
            write_microseconds: at_peak(
                a.len as f32 * b.len as f32 * (output_passes * problem.output.size()) as f32,
            ),
        }
    }

    /// How many stores of 32 lanes, or boxes, one warp issues for each slab.
    pub(super) fn stores_per_slab(&self) -> f32 {
        let cols = self.cols;
        match self.kernel.epilogue {
            Epilogue::Staged { row_bytes, .. } => {
                cols * self.kernel.output.size() as f32 / row_bytes as f32
            }
            Epilogue::Gated => cols / 64.0,
            Epilogue::Transposed => cols / 16.0,
            Epilogue::Direct | Epilogue::SplitK => {
                cols / 2.0 / self.kernel.tiling.cluster.k_splits() as f32
            }
        }
    }
}

/// How many times as many tiles a group takes, since it may start in the middle of a window.
fn straddling(problem: &Problem, tiling: &Tiling) -> f32 {
    let (rows, held) = (problem.a.len, tiling.tokens_of_cluster());
    match problem.labels.and_then(|labels| labels.alignment) {
        Some(alignment) if alignment < held => {
            (rows.div_ceil(alignment) + 1) as f32 / 2.0 / rows.div_ceil(held) as f32
        }
        _ => 1.0,
    }
}
