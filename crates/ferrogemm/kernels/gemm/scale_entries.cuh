// Where a stage of 128 along K keeps the scales or zero points of low-precision values. `S` describes those values.
#pragma once
#include "common/types.cuh"

// A stage is four blocks along K, and a block is what two 16-bit matrix instructions take.
constexpr u32 STAGE_K = 128, BLOCK_K = 32, STAGE_BLOCKS = STAGE_K / BLOCK_K;
constexpr u32 VECTOR_BYTES = 16, WORD_BYTES = 4;

// Each row has whole words, from byte `OFFSET` on.
template <class S, class T, u32 OFFSET> struct EntryLayout {
    using Entry = T;
    static constexpr u32 PER_STAGE = STAGE_K / S::k_per_scale, PER_WORD = WORD_BYTES / sizeof(T);
    static constexpr u32 ROW_WORDS = is_present<T> ? ceil_div(PER_STAGE, PER_WORD) : 0,
                         ROW_BYTES = ROW_WORDS * WORD_BYTES;
    // Where a word holds the entries of several stages, each of those gets a copy.
    static constexpr u32 STAGES_PER_WORD = ceil_div(PER_WORD, PER_STAGE);
    static constexpr bool SHARES_WORDS = STAGES_PER_WORD > 1;
    static constexpr u32 START = OFFSET, END = START + S::rows * ROW_BYTES;

    // Where a stage's first entry lies: among its row's words in global memory, and in that word.
    static DEVICE u32 first_word(u32 stage) { return stage / STAGES_PER_WORD * ROW_WORDS; }
    static DEVICE u32 first_byte(u32 stage) { return stage % STAGES_PER_WORD * (WORD_BYTES / STAGES_PER_WORD); }
};
