// Reads the operand fragments of `warp_mma` from shared memory, where they lie as `MmaOperand` describes.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

// Rows or columns that one read covers. Of B, that is the operands of two products.
constexpr u32 PIECE = 16;

enum class Side { A, B };

// A warp's `EXTENT` rows or columns from `first`. Unless K-major, they must not cross a multiple
// of 64, and `first` must be a multiple of `EXTENT`.
template <Side SIDE, u32 EXTENT, bool K_MAJOR = true> struct FragmentReader {
    static constexpr u32 PIECES = ceil_div(EXTENT, PIECE);
    static_assert(EXTENT % PIECE == 0 || (SIDE == Side::B && K_MAJOR && EXTENT % 8 == 0));
    static_assert(K_MAJOR || MMA_ROWS % EXTENT == 0);
    u32 offset;

    DEVICE explicit FragmentReader(u32 first) {
        u32 lane = lane_index(), low = lane / 8 % 2, high = lane / 16;
        u32 row = first + (SIDE == Side::A ? low : high) * 8, k_half = SIDE == Side::A ? high : low;
        offset = swizzled<LINE_BYTES>(
            K_MAJOR ? (row + lane % 8) * LINE_BYTES + k_half * 16
                    : (row / MMA_ROWS * MMA_ROWS + k_half * 8 + lane % 8) * LINE_BYTES + row % MMA_ROWS * 2);
    }

    DEVICE void read(u32 (&words)[4], u32 operand, u32 piece, u32 k_step) const {
        if constexpr (!K_MAJOR) {
            load_matrices_transposed(words, operand + (offset ^ piece * PIECE * 2) + k_step * 16 * LINE_BYTES);
        } else {
            u32 address = operand + (offset ^ k_step * MMA_K_BYTES) + piece * PIECE * LINE_BYTES;
            if ((piece + 1) * PIECE <= EXTENT) load_matrices(words, address);
            else load_two_matrices(reinterpret_cast<u32(&)[2]>(words), address);
        }
    }
};

// Adds 16 rows in registers times the `COLS` columns at `b`, over one step of K, to a warp's sums. They lie
// as wgmma would leave them.
template <class Element, u32 COLS>
DEVICE void multiply_by_shared(f32 (&sums)[COLS / 2], const u32 (&a)[4], u32 b, u32 k_step) {
    const FragmentReader<Side::B, COLS> reader(0);
    UNROLL for (u32 piece = 0; piece < reader.PIECES; ++piece) {
        // Keeps the assembler from reading all of them first, into registers that are not there.
        if (piece > 0 && piece % 4 == 0) __syncwarp();
        u32 words[4];
        reader.read(words, b, piece, k_step);
        UNROLL for (u32 half = 0; half < 2; ++half)
            if (piece * PIECE + half * 8 < COLS)
                warp_mma<Element>(&sums[piece * 8 + half * 4], a, words[2 * half], words[2 * half + 1]);
    }
}
