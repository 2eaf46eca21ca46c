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

// The scales or the zero points of one side's part of a stage. Each row has whole words, from byte `OFFSET` on.
template <class S, class T, u32 OFFSET> struct EntryLayout {
    using Entry = T;
    static constexpr u32 PER_STAGE = STAGE_K / S::k_per_scale, PER_WORD = WORD_BYTES / sizeof(T);
    static constexpr u32 ROW_WORDS = is_present<T> ? ceil_div(PER_STAGE, PER_WORD) : 0,
                         ROW_BYTES = ROW_WORDS * WORD_BYTES;
    // Where a word holds the entries of several stages, each of those gets a copy.
    static constexpr u32 STAGES_PER_WORD = ceil_div(PER_WORD, PER_STAGE);
    static constexpr bool SHARES_WORDS = STAGES_PER_WORD > 1;
    static constexpr u32 START = OFFSET, END = START + S::rows * ROW_BYTES;

    // Where in its row a stage's first entry lies.
    static DEVICE u32 first_byte(u32 stage) { return stage % STAGES_PER_WORD * (WORD_BYTES / STAGES_PER_WORD); }
};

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
