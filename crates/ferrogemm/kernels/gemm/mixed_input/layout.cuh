// The stages of the mixed-input GEMMs. `S` describes what one warp loads of one side: the weights, which lie
// along the tile's rows, or the tokens, which lie along its columns.
#pragma once
#include "common/scale_view.cuh"
#include "common/fragment.cuh"
#include "gemm/scale_entries.cuh"
#include "ptx/mma.cuh"
#include "ptx/small_copies.cuh"

// Rows that a warp reads at a time: one for each four lanes.
constexpr u32 OCTET = 8;

// One side's part of a stage: its values, its scales and its zero points.
template <class S> struct SideLayout {
    using Values = typename S::Values;
    static constexpr u32 ROW_BYTES = STAGE_K * sizeof(Values) / VALUES_PER_ELEMENT<Values>,
                         BLOCK_BYTES = ROW_BYTES / STAGE_BLOCKS;
    using Scales = EntryLayout<S, typename S::Scale, S::rows * ROW_BYTES>;
    using ZeroPoints = EntryLayout<S, typename S::ZeroPoint, Scales::END>;
    // Parts start at the first bank.
    // clang-format off
    static constexpr u32 BYTES = round_up(ZeroPoints::END, WARP_SIZE * WORD_BYTES);
    // clang-format on

    // Blocks change places from row to row, so that the lanes of one access meet no bank twice.
    static DEVICE u32 offset(u32 row, u32 byte) {
        const u32 twist = has_4_bits<Values> ? row / 2 % 4 : sizeof(Values) == 1 ? row % 4 : row % 2;
        return row * ROW_BYTES + (byte ^ twist * BLOCK_BYTES);
    }
};

// What one warp loads of a stage: its part of the weights, and then that of the tokens.
template <class Config> constexpr u32 TOKENS_IN_SLOT = SideLayout<typename Config::Weights>::BYTES;
template <class Config> constexpr u32 SLOT_BYTES = TOKENS_IN_SLOT<Config> + SideLayout<typename Config::Tokens>::BYTES;
