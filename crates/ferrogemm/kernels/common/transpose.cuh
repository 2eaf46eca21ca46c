// Transposing in one thread's registers.
#pragma once
#include "common/chunk.cuh"

// Moves the square of CHUNK by CHUNK elements at `row` and `col` of the source.
template <u32 CHUNK, class Element>
DEVICE void transpose_square(const GlobalMatrix<Element, true>& source, const GlobalMatrix<Element, true>& target,
                             u32 row, u32 col) {
    Chunk<Element, CHUNK> chunks[CHUNK];
    UNROLL for (u32 down = 0; down < CHUNK; ++down)
        chunks[down] = source.template load<CHUNK>(row + down, col);
    UNROLL for (u32 across = 0; across < CHUNK; ++across) {
        Chunk<Element, CHUNK> column;
        constexpr u32 PER_WORD = column.PER_WORD;
        const u32 word = across / PER_WORD, place = across % PER_WORD;
        const auto pair = [&](u32 down, u32 selector) {
            return __byte_perm(chunks[down].words[word], chunks[down + 1].words[word], selector);
        };
        UNROLL for (u32 index = 0; index < column.WORDS; ++index) {
            // Interleave the bytes of two rows, then the halves of two such pairs.
            const u32 halves = place % 2 == 0 ? 0x5410 : 0x7632, bytes = place < 2 ? 0x5140 : 0x7362;
            if constexpr (PER_WORD == 2) column.words[index] = pair(2 * index, halves);
            else column.words[index] = __byte_perm(pair(4 * index, bytes), pair(4 * index + 2, bytes), halves);
        }
        target.store(col + across, row, column);
    }
}
