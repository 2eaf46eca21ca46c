// The shared memory of a mixed-format GEMM. `S` describes one side: the weights, which lie along the
// tile's rows, or the tokens, which lie along its columns.
#pragma once
#include "common/scale_view.cuh"
#include "epilogue/fragment.cuh"
#include "ptx/mma.cuh"
#include "ptx/small_copies.cuh"

// A stage is four blocks along K, and a block is what two matrix instructions take.
constexpr u32 STAGE_K = 128, BLOCK_K = 32, STAGE_BLOCKS = STAGE_K / BLOCK_K;
constexpr u32 VECTOR_BYTES = 16, VECTOR_WORDS = 4;
// Rows that a warp reads at a time: one for each four lanes.
constexpr u32 OCTET = 8;

template <class K, class S> struct SideLayout {
    using Values = typename S::Values;
    using Scale = typename S::Scale;
    static constexpr u32 ROW_BYTES = STAGE_K * sizeof(Values) / VALUES_PER_ELEMENT<Values>;
    static constexpr u32 BLOCK_BYTES = ROW_BYTES / STAGE_BLOCKS, STAGE_BYTES = S::rows * ROW_BYTES;

    // Scales arrive as one vector for each row, which serves several stages. Fetching them for each
    // stage would move half as many sectors as the FP4 values do.
    static constexpr u32 SCALE_WORDS = ceil_div<u32>(STAGE_K / S::k_per_scale * sizeof(Scale), 4);
    static constexpr u32 STAGES_PER_VECTOR = VECTOR_WORDS / SCALE_WORDS;
    static constexpr u32 SCALE_SLOTS = ceil_div(K::stages - 1, STAGES_PER_VECTOR) + 1;
    static constexpr u32 SCALE_SLOT_BYTES = is_present<Scale> ? S::rows * VECTOR_BYTES : 0;
    // Such a word holds the scales of four stages, and each of those gets a copy.
    static constexpr bool SHARES_WORDS = sizeof(Scale) == 1 && S::k_per_scale == STAGE_K;

    static constexpr u32 BYTES = K::stages * STAGE_BYTES + SCALE_SLOTS * SCALE_SLOT_BYTES;

    u32 base;

    DEVICE u32 values(u32 slot) const { return base + slot * STAGE_BYTES; }

    // Where the words of the tile's `step`th stage start in the first row.
    DEVICE u32 scales(u32 step) const {
        return values(K::stages) + step / STAGES_PER_VECTOR % SCALE_SLOTS * SCALE_SLOT_BYTES + step % STAGES_PER_VECTOR * SCALE_WORDS * 4;
    }

    // Blocks change places from row to row, so that the lanes of one access meet no bank twice.
    static DEVICE u32 offset(u32 row, u32 byte) {
        const u32 twist = is_fp4<Values> ? row / 2 % 4 : sizeof(Values) == 1 ? row % 4 : row % 2;
        return row * ROW_BYTES + (byte ^ twist * BLOCK_BYTES);
    }
};

template <class K> struct MixedLayout {
    using Weights = SideLayout<K, typename K::Weights>;
    using Tokens = SideLayout<K, typename K::Tokens>;
    static constexpr u32 INBOX = Weights::BYTES + Tokens::BYTES;
    static constexpr u32 BARRIER = INBOX + K::inbox_bytes;
    static_assert(BARRIER + Barrier::BYTES == K::shared_bytes);

    u32 base;

    DEVICE Weights weights() const { return {base}; }
    DEVICE Tokens tokens() const { return {base + Weights::BYTES}; }
};
