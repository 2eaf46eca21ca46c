// Queries, keys or values in shared memory: for each 64 columns, a swizzled line for each row.
#pragma once
#include "ptx/shared.cuh"

constexpr u32 PANEL_COLS = 64;

template <u32 ROWS> struct Panels {
    static constexpr u32 LINE = 128, CHUNK = 16, LINE_CHUNKS = LINE / CHUNK, PANEL_BYTES = ROWS * LINE;

    static DEVICE constexpr u32 bytes(u32 cols) { return ceil_div(cols, PANEL_COLS) * PANEL_BYTES; }

    static DEVICE u32 offset(u32 row, u32 chunk) {
        return chunk / LINE_CHUNKS * PANEL_BYTES + swizzled<LINE>(row * LINE + chunk % LINE_CHUNKS * CHUNK);
    }

    // For `ldmatrix` and `stmatrix`: from a lane's address in the first 16 columns to that in others.
    static DEVICE u32 at_step(u32 address, u32 step) {
        return (address ^ step % 4 * 2 * CHUNK) + step / 4 * PANEL_BYTES;
    }

    // A lane's offset for 16 rows as an MMA's left operand, or as its result.
    static DEVICE u32 lane_offset(u32 row) { return offset(row + lane_index() % 16, lane_index() / 16); }

    // The same for 16 rows as the right operand, or for a result that is stored transposed.
    static DEVICE u32 crossed_lane_offset(u32 chunk) {
        return offset(lane_index() / 16 * 8 + lane_index() % 8, chunk + lane_index() / 8 % 2);
    }
};
