// The stages of the mixed-input GEMMs. `S` describes what one warp loads of one side: the weights, which lie
// along the tile's rows, or the tokens, which lie along its columns.
#pragma once
#include "common/scale_view.cuh"
#include "common/fragment.cuh"
#include "ptx/mma.cuh"
#include "ptx/small_copies.cuh"

// A stage is four blocks along K, and a block is what two matrix instructions take.
constexpr u32 STAGE_K = 128, BLOCK_K = 32, STAGE_BLOCKS = STAGE_K / BLOCK_K;
constexpr u32 VECTOR_BYTES = 16, WORD_BYTES = 4;
// Rows that a warp reads at a time: one for each four lanes.
constexpr u32 OCTET = 8;

// Passed through a shuffle, a lane's offset stays in a register. Else the assembler derives it anew in every stage.
DEVICE u32 kept(u32 value) { return __shfl_sync(ALL_LANES, value, lane_index()); }

// One side's part of a stage: its values, and then its scales in whole words.
template <class S> struct SideLayout {
    using Values = typename S::Values;
    using Scale = typename S::Scale;
    static constexpr u32 ROW_BYTES = STAGE_K * sizeof(Values) / VALUES_PER_ELEMENT<Values>,
                         BLOCK_BYTES = ROW_BYTES / STAGE_BLOCKS;
    static constexpr u32 SCALE_WORDS =
        is_present<Scale> ? ceil_div<u32>(STAGE_K / S::k_per_scale * sizeof(Scale), WORD_BYTES) : 0;
    static constexpr u32 SCALE_ROW_BYTES = SCALE_WORDS * WORD_BYTES;
    // Such a word holds the scales of four stages, and each of those gets a copy.
    static constexpr bool SHARES_WORDS = sizeof(Scale) == 1 && S::k_per_scale == STAGE_K;
    static constexpr u32 SCALES = S::rows * ROW_BYTES;
    // Parts start at the first bank.
    // clang-format off
    static constexpr u32 BYTES = round_up(SCALES + S::rows * SCALE_ROW_BYTES, WARP_SIZE * WORD_BYTES);
    // clang-format on

    // Blocks change places from row to row, so that the lanes of one access meet no bank twice.
    static DEVICE u32 offset(u32 row, u32 byte) {
        const u32 twist = is_fp4<Values> ? row / 2 % 4 : sizeof(Values) == 1 ? row % 4 : row % 2;
        return row * ROW_BYTES + (byte ^ twist * BLOCK_BYTES);
    }
};

// What one warp loads of a stage: its part of the weights, and then that of the tokens.
template <class Config> constexpr u32 TOKENS_IN_SLOT = SideLayout<typename Config::Weights>::BYTES;
template <class Config> constexpr u32 SLOT_BYTES = TOKENS_IN_SLOT<Config> + SideLayout<typename Config::Tokens>::BYTES;
