//! Prices a mixed-input product. Issuing instructions bounds it about as tightly as memory does.

use super::kernel::MixedKernel;
use super::tiling::{PRODUCER_WARPS, STRIP_COLS};
use super::types::{ScaleUse, SideFormat};
use crate::DType;
use crate::ops::gemm::fitted::{CLOCKS_PER_MICROSECOND, cost_model, soft_max};

const SCHEDULERS: f32 = 4.0;

cost_model! { MixedCostModel {
    /// From one kernel's end to the next one's first product.
    launch: 1790.0,
    /// Extra for a block that has a multiprocessor to itself, and so starts after its predecessor.
    exclusive_launch: 107.0,
    /// Extra for a cluster, and for each of its blocks.
    cluster_launch: 593.0,
    cluster_block: 17.6,
    /// For each piece of a wgmma tile that a block of a cluster adds up.
    exchanged_piece: 20.2,
    /// A scheduler's clocks for one of a warp's stages: in any case, for each instruction that
    /// dequantizes, for each 512 bytes copied, and for the products of each piece.
    stage: 22.7,
    dequantizing: 1.3,
    copy: 14.1,
    piece: 28.8,
    /// The first and the last of those in a wgmma tile.
    wgmma_stage: 93.0,
    wgmma_piece: 18.1,
    /// The weight of a producer warp's work, relative to the others'.
    producing: 1.41,
    /// For each scale of a piece's sums.
    scaled_piece: 6.6,
    /// The time of a warp that has the scheduler to itself, relative to those.
    lone_warp: 1.15,
    lone_wgmma_warp: 0.726,
    /// From freeing a stage to finding it filled.
    refill: 865.0,
    /// A scheduler's clocks for each warp of a tile: in any case, and for each piece.
    tile: 109.0,
    stored_piece: 126.0,
    /// What a block waits between one tile's products and the next's, and more for each piece that
    /// a warp stores.
    tile_change: 302.0,
    stored_piece_delay: 37.5,
    /// The same two for a wgmma tile.
    wgmma_tile_change: 1450.0,
    wgmma_piece_delay: 19.9,
    /// Extra for that in groups.
    grouped_tile_change: 920.0,
    /// For each 128 bytes that one multiprocessor fetches.
    fetched_line: 1.35,
    /// Memory time relative to the peak rate, and extra while the warps read short runs of each row.
    read_slowdown: 0.977,
    short_runs: 0.304,
    /// Extra for each warp of a block. Small blocks fall out of step, and so read more evenly.
    reads_in_step: 0.0211,
    /// Extra in groups for each 64 rows of an `mma.sync` tile. Blocks take those in rotation, and end
    /// further apart the larger they are.
    grouped_rows: 0.172,
    /// How little the looser limits matter, within a wave and within a launch.
    wave_sharpness: 2.57,
    launch_sharpness: 4.32,
}}

/// What a launch has to do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Workload {
    /// Tiles, or shares of one, on the busiest multiprocessor.
    pub busiest_turns: u32,
    /// Stages for each warp in a turn.
    pub steps: u32,
    /// The tokens that a tile has to fetch.
    pub live_cols: f32,
    /// To read the weights once at the peak rate.
    pub read_microseconds: f32,
}

impl MixedCostModel {
    /// The estimated time of one call among back-to-back ones.
    pub(super) fn microseconds(&self, kernel: &MixedKernel, work: &Workload) -> f32 {
        let MixedKernel { types, tiling, blocks_per_sm, .. } = *kernel;
        let (waves, rest) =
            (work.busiest_turns / blocks_per_sm, work.busiest_turns % blocks_per_sm);
        let busiest_sm = waves as f32 * self.wave(kernel, work, blocks_per_sm)
            + if rest > 0 { self.wave(kernel, work, rest) } else { 0.0 };

        let stages = work.busiest_turns as f32 * work.steps as f32;
        let stage_bytes = (tiling.rows * types.weights.stage_bytes()) as f32
            + work.live_cols * types.tokens.stage_bytes() as f32;
        let together = tiling.warps_along_k() as f32;
        let fetches = stages * together * stage_bytes / 128.0 * self.fetched_line;
        let lines_of_run = together * types.weights.stage_bytes() as f32 / 128.0;
        let grouped_rows = if types.is_grouped && !tiling.uses_wgmma { tiling.rows } else { 0 };
        let memory = CLOCKS_PER_MICROSECOND
            * work.read_microseconds
            * (self.read_slowdown
                + self.short_runs / lines_of_run
                + self.reads_in_step * together
                + self.grouped_rows * grouped_rows as f32 / 64.0);
        let cluster = match tiling.k_splits {
            1 => 0.0,
            blocks if tiling.uses_wgmma => {
                self.cluster_launch
                    + self.exchanged_piece * tiling.warps as f32 * tiling.pieces_of_warp() as f32
                        / blocks as f32
            }
            blocks => self.cluster_launch + self.cluster_block * blocks as f32,
        };
        (self.launch
            + if blocks_per_sm == 1 { self.exclusive_launch } else { 0.0 }
            + cluster
            + soft_max([busiest_sm, fetches, memory], self.launch_sharpness))
            / CLOCKS_PER_MICROSECOND
    }

    /// One turn each for `blocks` blocks that share a multiprocessor.
    fn wave(&self, kernel: &MixedKernel, work: &Workload, blocks: u32) -> f32 {
        let (tiling, stage, steps) = (&kernel.tiling, self.stage(kernel), work.steps as f32);
        let sharers = ((blocks * tiling.warps) as f32 / SCHEDULERS).ceil();
        let pieces = tiling.pieces_of_warp();
        let issuing = steps * stage + self.tile + self.stored_piece * pieces as f32;
        let (lone_warp, change) = match tiling.uses_wgmma {
            true => (
                self.lone_wgmma_warp,
                self.wgmma_tile_change + self.wgmma_piece_delay * pieces as f32,
            ),
            false => (
                self.lone_warp,
                self.tile_change + self.stored_piece_delay * pieces.div_ceil(tiling.warps) as f32,
            ),
        };
        let step = (stage * lone_warp).max(self.refill / (tiling.stages - 1) as f32);
        let waiting = change + if kernel.types.is_grouped { self.grouped_tile_change } else { 0.0 };
        let limits = [sharers * issuing + waiting / blocks as f32, steps * step + waiting];
        soft_max(limits, self.wave_sharpness)
    }

    fn stage(&self, kernel: &MixedKernel) -> f32 {
        let MixedKernel { types, tiling, .. } = kernel;
        let (mut stage, mut piece) = match tiling.uses_wgmma {
            true => (self.wgmma_stage, self.wgmma_piece),
            false => (self.stage, self.piece),
        };
        // A scheduler's producer warp serves each of its consumers.
        let share = if tiling.uses_wgmma {
            self.producing * PRODUCER_WARPS as f32 / tiling.warps as f32
        } else {
            1.0
        };
        let loaded = tiling.loaded_by_warp().map(|rows| share * rows as f32);
        let dequantized = [tiling.rows_of_warp() as f32, loaded[1]];
        for (index, format) in [types.weights, types.tokens].into_iter().enumerate() {
            let scale_use = types.scale_uses(tiling)[index];
            let instructions = dequantizing_instructions(format, scale_use, types.compute(tiling));
            stage += self.dequantizing * dequantized[index] / STRIP_COLS as f32
                * instructions as f32
                + self.copy * loaded[index] * format.stage_bytes() as f32 / 512.0;
            piece += match scale_use {
                ScaleUse::PerBlock => 4.0 * self.scaled_piece,
                ScaleUse::PerStage => self.scaled_piece,
                ScaleUse::None | ScaleUse::InValues => 0.0,
            };
        }
        stage + piece * tiling.pieces_of_warp() as f32
    }
}

/// About what `gemm/mixed_input/dequantizer.cuh` takes for eight rows of a stage.
fn dequantizing_instructions(format: SideFormat, scale_use: ScaleUse, compute: DType) -> u32 {
    let values = match format.values {
        DType::E2M1x2 => 45,
        DType::I4x2 => 39 + 6 * u32::from(format.has_zero_points),
        DType::E4M3 | DType::E5M2 if compute == DType::BF16 => 68,
        _ => 20,
    };
    values + if matches!(scale_use, ScaleUse::InValues | ScaleUse::PerBlock) { 20 } else { 0 }
}
