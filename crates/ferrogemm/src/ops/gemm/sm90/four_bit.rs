//! What four-bit weights change in a Hopper GEMM kernel.

use super::HopperKernel;
use crate::DType;
use crate::device::Resources;
use crate::kernel::{LINE_BYTES, WARP_SIZE};
use crate::ops::gemm::tiled::epilogue::common_power_of_two;
use crate::ops::gemm::tiled::microscales::WORD_BYTES;
use crate::ops::gemm::tiled::problem::{Problem, Schedule, WeightConversion};
use crate::ops::gemm::tiled::tiling::{Cluster, Tiling};

const RESTATED_COLS: u32 = 128;
/// With more tokens, a stage's own cost counts for little.
const WIDEST_DEEP_TILE: u32 = 64;
/// Two boxes of 64 bytes a row.
pub(super) const RESTATED_STAGING_BYTES: u32 = 2048;

/// Tilings that the cost model would overrate.
pub(super) fn never_wins(problem: &Problem, tiling: &Tiling, resources: &Resources) -> bool {
    let is_dense = problem.schedule == Schedule::Dense;
    let blocks = problem.cluster_tiles(tiling).map(|tiles| tiles * tiling.cluster.size());
    // Behind another kernel, two compact blocks may land on one multiprocessor and leave another
    // idle. Where converting sets the pace, they then take twice as long.
    let may_crowd = tiling.is_compact
        && is_dense
        && problem.feed.is_none()
        && blocks.is_some_and(|blocks| blocks <= resources.sms);
    // Its scheduler lacks the registers.
    let spills = problem.conversion(tiling) == Some(WeightConversion::Restated)
        && tiling.splits_tail
        && !is_dense;
    problem.has_four_bit_weights() && (may_crowd || spills)
}

impl HopperKernel {
    /// Warps read four-bit stages themselves, which a pair's signals would not order before the other
    /// block's loads. Where scales may lie too far apart, as under FP8 or FP16, that goes for the tokens too.
    pub(super) fn can_convert(&self, resources: &Resources) -> bool {
        let Tiling { cluster, cols, warpgroups, row_steps, is_compact, .. } = self.tiling;
        let has_windows = self.input == DType::F16
            && self.four_bit_weights.is_some_and(|format| format.scale() == DType::E8M0);
        // One window serves both slices of a deep stage, so like split-K it may change the sums' order.
        let may_be_deep = self.has_four_bit_rows()
            && cols <= WIDEST_DEEP_TILE
            && self.feed.is_none()
            && resources.may_split_k;
        match self.conversion {
            _ if self.tiling.is_deep && !may_be_deep => false,
            None => true,
            Some(WeightConversion::W4a16) if has_windows => !cluster.shares_an_operand(),
            Some(WeightConversion::W4a16) => cluster != Cluster::SharedRows,
            Some(WeightConversion::W4a8) => !cluster.shares_an_operand() && row_steps == 1,
            // Its rare stages sum in another order than those of swapped tiles.
            Some(WeightConversion::Restated) => {
                self.is_scaled()
                    && (warpgroups, row_steps, cols, is_compact) == (2, 2, RESTATED_COLS, false)
                    && cluster != Cluster::SharedCols
                    && !self.tiling.stages_whole_output
                    && self.feed.is_none()
                    && self.stages >= 4
                    && resources.may_split_k
            }
        }
    }

    pub(super) fn has_four_bit_rows(&self) -> bool {
        self.four_bit_weights.is_some() && self.tiling.is_swapped
    }

    /// A thread for each column.
    pub(super) fn restating_warps(&self) -> u32 {
        let restates = self.conversion == Some(WeightConversion::Restated);
        u32::from(restates) * RESTATED_COLS / WARP_SIZE
    }

    /// The bytes of one of an operand's lines.
    pub(super) fn line_bytes(&self, is_b: bool) -> u32 {
        self.row_bytes(is_b).min(LINE_BYTES)
    }

    /// The lines that each of an operand's rows has in a stage.
    pub(super) fn lines(&self, is_b: bool) -> u32 {
        self.row_bytes(is_b).div_ceil(LINE_BYTES)
    }

    /// Its products' widths are the multiples of this. Each width takes a mainloop of its own.
    pub(super) fn width_step(&self) -> u32 {
        let cols = self.mma_cols();
        match self.conversion {
            _ if self.tiling.is_deep && self.schedule == Schedule::RowGroups && cols <= 32 => 8,
            Some(WeightConversion::W4a8) => cols.min(16),
            Some(WeightConversion::W4a16) if self.schedule == Schedule::RowGroups => {
                common_power_of_two(cols, if cols > 96 { 32 } else { 16 })
            }
            _ => cols,
        }
    }

    /// For the scales and zero points of one slice's four-bit weights. The spare bytes put the next
    /// slice's in other banks.
    pub(super) fn scale_word_bytes(&self) -> u32 {
        self.four_bit_weights.map_or(0, |format| {
            let of_scales = LINE_BYTES as usize / format.block()[1] * format.scale().size();
            let words = of_scales.div_ceil(WORD_BYTES) + usize::from(format.has_zero_points());
            self.operand(!self.tiling.is_swapped).0 * (words * WORD_BYTES) as u32
                + u32::from(self.has_early_row_scales()) * self.tiling.rows() * 4
                + 32
        })
    }

    /// Whether the tokens' scales are fetched with those.
    pub(super) fn has_early_row_scales(&self) -> bool {
        self.restating_warps() > 0 && !self.a_scales_tile && self.a_scale_span == 1
    }

    /// What the restating warps tell the consumers of each stage: eight bytes a column, and flags.
    pub(super) fn note_bytes(&self) -> u32 {
        if self.restating_warps() > 0 { 8 * RESTATED_COLS + 16 } else { 0 }
    }
}
