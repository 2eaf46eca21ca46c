//! The shared memory and the registers that a mixed-input kernel needs.

use super::tiling::{MOST_MMA_COLS, MixedTiling, PRODUCER_WARPS, SLAB_ROWS, STRIP_COLS};
use super::types::{MixedTypes, STAGE_K, ScaleUse};
use crate::device::Resources;
use crate::kernel::{BARRIER_BYTES, WARP_SIZE};

const PIECE_BYTES: u32 = SLAB_ROWS * STRIP_COLS * size_of::<f32>() as u32;
/// Stages of dequantized tokens in the wgmma kernel.
const DEQUANTIZED_SLOTS: u32 = 2;
/// What a producer warp keeps of its registers.
pub(super) const PRODUCER_REGISTERS: u32 = 88;

/// The shared memory of a block.
pub(super) fn used_bytes(types: &MixedTypes, tiling: &MixedTiling) -> u32 {
    let [rows, cols] = tiling.loaded_by_warp();
    let ring = tiling.stages * (types.weights.bytes(rows) + types.tokens.bytes(cols));
    let pieces = tiling.rows / SLAB_ROWS * (tiling.cols / STRIP_COLS);
    let inbox = match tiling.k_splits {
        1 => 0,
        blocks => pieces.next_multiple_of(blocks) * PIECE_BYTES,
    };
    if tiling.uses_wgmma {
        let dequantized = DEQUANTIZED_SLOTS * tiling.cols * STAGE_K * size_of::<u16>() as u32;
        (dequantized + PRODUCER_WARPS * ring).max(inbox) + (1 + 2 * tiling.stages) * BARRIER_BYTES
    } else {
        tiling.warps * ring + inbox + BARRIER_BYTES
    }
}

/// How many blocks fit one multiprocessor, if any does.
pub(super) fn most_blocks(
    types: &MixedTypes,
    tiling: &MixedTiling,
    resources: &Resources,
) -> Option<u32> {
    let bytes = used_bytes(types, tiling);
    (1..=most_warps(types, tiling) / tiling.all_warps())
        .rev()
        .find(|&blocks| bytes <= resources.shared_bytes_for_each(blocks))
}

/// Warps for which one multiprocessor has registers: 16 of 128 each, 12 of 168 or 8 of 255. The
/// bounds come from `ferrogemm-sweep compile`. Within them, few kernels spill.
fn most_warps(types: &MixedTypes, tiling: &MixedTiling) -> u32 {
    // Beside a schedule of groups, a producer warp has room for one row of zero points in each lane.
    let has_many_zero_points =
        types.weights.has_zero_points && tiling.loaded_by_warp()[0] > WARP_SIZE;
    if tiling.uses_wgmma && types.is_grouped && has_many_zero_points {
        return 0;
    }
    let uses = types.scale_uses(tiling);
    let scales_sums = uses.contains(&ScaleUse::PerBlock) || uses.contains(&ScaleUse::PerStage);
    let is_unaligned = !(types.weights.has_aligned_scales && types.tokens.has_aligned_scales);
    let pressure = tiling.pieces_of_warp() * (1 + u32::from(scales_sums))
        + 2 * u32::from(types.is_grouped)
        + u32::from(tiling.cols >= MOST_MMA_COLS)
        + u32::from(is_unaligned)
        + 4 * u32::from(!tiling.k_splits.is_power_of_two());
    match (tiling.uses_wgmma, pressure) {
        (false, ..=6) | (true, ..=20) => 16,
        (false, ..=11) | (true, ..=36) => 12,
        (false, ..=23) => 8,
        _ => 0,
    }
}

/// The registers of the wgmma kernel's consumers, or zero if they need none of the producers'.
pub(super) fn consumer_registers(tiling: &MixedTiling, blocks_per_sm: u32) -> u32 {
    const PER_LANE_OF_SM: u32 = 2048;
    let at_launch = PER_LANE_OF_SM / (blocks_per_sm * tiling.all_warps()) / 8 * 8;
    let spared = (at_launch - PRODUCER_REGISTERS) * PRODUCER_WARPS / tiling.warps;
    if at_launch < 256 { at_launch + spared / 8 * 8 } else { 0 }
}
