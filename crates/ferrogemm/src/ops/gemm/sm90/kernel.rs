//! One Hopper GEMM kernel: how it spends shared memory and registers.

use super::four_bit::RESTATED_STAGING_BYTES;
use super::turns;
use crate::device::Resources;
use crate::kernel::{BARRIER_BYTES, LINE_BYTES, WARP_SIZE};
use crate::ops::gemm::feed::{Feed, MOST_QUANTIZED_TOKENS};
use crate::ops::gemm::tiled::epilogue::{Epilogue, common_power_of_two, output_bytes_per_warp};
use crate::ops::gemm::tiled::problem::{Problem, Schedule, WeightConversion};
use crate::ops::gemm::tiled::tiling::{Cluster, SLAB_ROWS, Tiling};
use crate::{DType, Format};

const MAX_STAGES: u32 = 24;
const TILE_QUEUE_BYTES: u32 = 256;
/// A mailbox and two barriers.
const TICKET_BYTES: u32 = 32;
const PIECE_LINES: u32 = 32;

/// Everything that changes a GEMM kernel's code. Sizes and strides are not among it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HopperKernel {
    pub(crate) tiling: Tiling,
    pub(crate) schedule: Schedule,
    pub(crate) input: DType,
    pub(crate) output: DType,
    pub(crate) addend: Option<DType>,
    pub(crate) bias: Option<DType>,
    pub(crate) a_is_k_major: bool,
    pub(crate) b_is_k_major: bool,
    /// Rows, and columns, of a tile that take the same scale.
    pub(crate) a_scale_span: u32,
    pub(crate) b_scale_span: u32,
    /// Whether those scales multiply the tile's totals, in place of each stage's sums.
    pub(crate) a_scales_tile: bool,
    pub(crate) b_scales_tile: bool,
    pub(crate) is_promoted: bool,
    pub(crate) four_bit_weights: Option<Format>,
    pub(crate) conversion: Option<WeightConversion>,
    /// Of a row of the tile, and of a column, in one slice of K.
    pub(crate) slice_bytes: [u32; 2],
    pub(crate) feed: Option<Feed>,
    /// The type of the labels, if it reads any itself, and the rows of a window of them.
    pub(crate) label: Option<DType>,
    pub(crate) window_rows: Option<u32>,
    /// Whether blocks take their next tile when they are ready for it, rather than in rotation.
    pub(crate) draws_tickets: bool,
    pub(crate) epilogue: Epilogue,
    pub(crate) stages: u32,
}

impl HopperKernel {
    /// The kernel for a tiling, or `None` if the problem or the device rules it out.
    pub(crate) fn new(problem: &Problem, tiling: Tiling, resources: &Resources) -> Option<Self> {
        let (a, b) = problem.sides(tiling.is_swapped);
        let epilogue = Epilogue::new(problem, &tiling)?;
        let (conversion, mut slice_bytes) = (problem.conversion(&tiling), problem.slice_bytes());
        slice_bytes.rotate_left(tiling.is_swapped.into());
        let mut kernel = Self {
            tiling,
            schedule: problem.schedule,
            input: problem.input,
            output: problem.output,
            addend: epilogue.addend(problem),
            bias: problem.bias,
            a_is_k_major: a.is_k_major,
            b_is_k_major: b.is_k_major,
            a_scale_span: if a.has_row_scales { 1 } else { SLAB_ROWS },
            b_scale_span: if b.has_row_scales {
                1
            } else {
                common_power_of_two(tiling.cols / col_steps(problem.is_promoted, tiling.cols), 128)
            },
            a_scales_tile: a.scales_tile,
            b_scales_tile: b.scales_tile || conversion == Some(WeightConversion::Restated),
            is_promoted: problem.is_promoted,
            four_bit_weights: problem.four_bit_weights,
            conversion,
            slice_bytes,
            feed: problem.feed,
            label: problem.labels.map(|labels| labels.dtype),
            window_rows: problem.window_rows(&tiling),
            draws_tickets: turns::draws_tickets(problem, &tiling, resources),
            epilogue,
            stages: 0,
        };

        let budget = resources.shared_bytes_for_each(tiling.blocks_per_sm());
        kernel.stages =
            (budget.saturating_sub(kernel.fixed_bytes()) / kernel.stage_bytes()).min(MAX_STAGES);
        let whole_tiles_only = !b.is_k_major && !tiling.cols.is_multiple_of(64);
        let uneven_halves =
            tiling.cluster == Cluster::SharedCols && !tiling.cols.is_multiple_of(16);
        // The assembler wants one instruction to fit the registers that a thread starts with, and
        // its accumulators start at register 24.
        let spills = (kernel.col_steps() > 1 && kernel.promotes_by_column())
            || kernel.mma_cols() / 2 + 26 > kernel.even_registers();
        let splits_twice =
            tiling.splits_tail && (tiling.cluster.k_splits() > 1 || kernel.window_rows.is_some());
        let is_possible = !(whole_tiles_only || uneven_halves || spills || splits_twice)
            && kernel.can_feed()
            && kernel.can_convert(resources);
        (is_possible && kernel.stages >= 3 && kernel.registers_needed() <= kernel.register_limit())
            .then_some(kernel)
    }

    fn can_feed(&self) -> bool {
        let Tiling { is_swapped, cluster, cols, .. } = self.tiling;
        match self.feed {
            None => true,
            Some(Feed::Gather) => !is_swapped && cluster != Cluster::SharedRows,
            Some(Feed::Quantize(_) | Feed::Activate) => {
                is_swapped
                    && cols as usize <= MOST_QUANTIZED_TOKENS
                    && !cluster.shares_an_operand()
                    && self.quantizer_warps() > 0
                    && self.registers_needed() <= self.even_registers()
            }
        }
    }

    /// They take the stages in turn, and come in warpgroups of their own. Each needs 64 registers.
    pub(crate) fn quantizer_warps(&self) -> u32 {
        let room = 8 / self.tiling.blocks_per_sm() - self.tiling.warpgroups - 1;
        let warpgroups = room.min(self.stages / 4).min(2);
        self.feed.and_then(Feed::token_type).map_or(0, |_| 4 * warpgroups)
    }

    /// An operand's lines in a tile, whether it is K-major, and the cluster that would share it.
    pub(super) fn operand(&self, is_b: bool) -> (u32, bool, Cluster) {
        match is_b {
            false => (self.tiling.rows(), self.a_is_k_major, Cluster::SharedRows),
            true => (self.tiling.cols, self.b_is_k_major, Cluster::SharedCols),
        }
    }

    /// A tall tile takes a short group's rows in boxes of this many, or none if this is zero.
    pub(crate) fn piece_lines(&self) -> u32 {
        let (extent, is_k_major, sharing) = self.operand(self.tiling.is_swapped);
        let has_pieces = self.schedule == Schedule::RowGroups
            && is_k_major
            && self.tiling.cluster != sharing
            && extent > 2 * PIECE_LINES;
        if has_pieces { PIECE_LINES } else { 0 }
    }

    pub(crate) fn is_scaled(&self) -> bool {
        self.input == DType::E4M3
    }

    /// Whether each stage has a scale for each column, which takes twice the arithmetic.
    pub(crate) fn promotes_by_column(&self) -> bool {
        self.is_scaled() && self.b_scale_span == 1 && !self.b_scales_tile
    }

    /// One more warpgroup is the producer: it schedules and loads.
    pub(crate) fn threads(&self) -> u32 {
        (self.tiling.warpgroups + 1) * 128
            + (self.quantizer_warps() + self.restating_warps()) * WARP_SIZE
    }

    pub(crate) fn col_steps(&self) -> u32 {
        col_steps(self.is_promoted, self.tiling.cols)
    }

    pub(crate) fn mma_cols(&self) -> u32 {
        self.tiling.cols / self.col_steps()
    }

    /// Registers for each consumer thread and for each producer, where the even split
    /// that a block starts with would not do.
    pub(crate) fn register_split(&self) -> Option<(u32, u32)> {
        let needed = self.registers_needed();
        match (self.tiling.warpgroups, self.tiling.is_compact) {
            _ if needed <= self.even_registers() => None,
            _ if self.restating_warps() > 0 => Some((216, 40)),
            (1, true) => Some((216, 40)),
            (2, true) => Some((104, 32)),
            // With fewer, each of the gather's copies waits for the last one to give up its address.
            (2, false) if self.feed == Some(Feed::Gather) => Some((224, 56)),
            (2, false) if needed > 232 => Some((240, 24)),
            (2, false) => Some((232, 40)),
            (3, false) => Some((160, 32)),
            _ => None,
        }
    }

    fn even_registers(&self) -> u32 {
        (65536 / (self.threads() * self.tiling.blocks_per_sm())).min(255) / 8 * 8
    }

    fn register_limit(&self) -> u32 {
        self.register_split().map_or(self.even_registers(), |(consumer, _)| consumer)
    }

    fn registers_needed(&self) -> u32 {
        const BOOKKEEPING: u32 = 16;
        let totals = self.tiling.row_steps * self.tiling.cols / 2;
        if !self.is_promoted {
            // Three blocks of operands, and their scales.
            let converting = if self.has_four_bit_rows() { 32 } else { 0 };
            return totals + converting + 2 * BOOKKEEPING;
        }
        let col_scales = if self.promotes_by_column() { self.mma_cols() / 4 } else { 8 };
        // The operand, and each row's window and scales.
        let converting = if self.has_four_bit_rows() { 20 } else { 0 };
        totals
            + self.tiling.slices() * (self.mma_cols() / 2 + col_scales + converting)
            + BOOKKEEPING
    }

    /// Whether there is room for a third set of values beside the totals and the partial sums.
    pub(crate) fn has_registers_for_scale_products(&self) -> bool {
        self.registers_needed() + self.mma_cols() / 4 < self.register_limit()
    }

    pub(crate) fn epilogue_bytes_per_warp(&self) -> u32 {
        let bytes = self.epilogue.shared_bytes_per_warp(&self.tiling, self.output);
        let is_short = self.restating_warps() > 0 && self.epilogue.chunk_row_bytes() > 0;
        if is_short { RESTATED_STAGING_BYTES } else { bytes }
    }

    /// Whether a warp has staging for its whole share of a tile.
    pub(crate) fn stages_all_output(&self) -> bool {
        self.epilogue_bytes_per_warp() >= output_bytes_per_warp(&self.tiling, self.output)
    }

    pub(crate) fn operand_bytes(&self) -> u32 {
        self.tiling.rows() * self.row_bytes(false)
            + self.tiling.cols * self.lines(true) * LINE_BYTES
    }

    /// What each of an operand's rows has in a stage.
    pub(super) fn row_bytes(&self, is_b: bool) -> u32 {
        self.slice_bytes[usize::from(is_b)] * self.tiling.slices()
    }

    /// The bytes of the scales that come once for a tile, or else of those in each stage.
    fn scale_bytes(&self, of_tile: bool) -> u32 {
        let bytes = |extent: u32, span: u32, scales_tile: bool| {
            let counts = self.is_scaled() && scales_tile == of_tile;
            if counts { (extent / span * 4).next_multiple_of(16) } else { 0 }
        };
        let of_rows = match self.has_four_bit_rows() || self.has_early_row_scales() {
            true => 0,
            false => bytes(self.tiling.rows(), self.a_scale_span, self.a_scales_tile),
        };
        of_rows + bytes(self.tiling.cols, self.b_scale_span, self.b_scales_tile)
    }

    fn stage_bytes(&self) -> u32 {
        self.operand_bytes()
            + self.tiling.slices() * (self.scale_bytes(false) + 2 * self.scale_word_bytes())
            + self.note_bytes()
            + (2 + u32::from(self.feed == Some(Feed::Gather) || self.restating_warps() > 0))
                * BARRIER_BYTES
    }

    fn fixed_bytes(&self) -> u32 {
        let tile_scales = self.scale_bytes(true);
        self.tiling.warpgroups * 4 * (self.epilogue_bytes_per_warp() + BARRIER_BYTES)
            + if tile_scales > 0 { tile_scales + 2 * BARRIER_BYTES } else { 0 }
            + TILE_QUEUE_BYTES
            + u32::from(self.draws_tickets) * TICKET_BYTES
    }

    pub(crate) fn total_shared_bytes(&self) -> u32 {
        self.fixed_bytes() + self.stages * self.stage_bytes()
    }

    pub(crate) fn way_of_storing(&self) -> &'static str {
        self.epilogue.in_words()
    }
}

/// FP8 sums each step into spare registers, of which a wide tile has only half enough.
fn col_steps(is_promoted: bool, cols: u32) -> u32 {
    if is_promoted && cols > 192 { 2 } else { 1 }
}
