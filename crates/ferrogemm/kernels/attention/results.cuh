// Attention's epilogue: normalises and stores a warp's 16 rows, and their log-sum-exp (LSE).
#pragma once
#include "attention/softmax.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

// Queries, keys or values in shared memory: for each 64 columns, a swizzled line for each row.
template <u32 ROWS> struct Panels {
    static constexpr u32 LINE = 128, CHUNK = 16, LINE_CHUNKS = LINE / CHUNK, PANEL_BYTES = ROWS * LINE;

    static DEVICE u32 offset(u32 row, u32 chunk) {
        return chunk / LINE_CHUNKS * PANEL_BYTES + swizzled<LINE>(row * LINE + chunk % LINE_CHUNKS * CHUNK);
    }

    // For `ldmatrix` and `stmatrix`: from a lane's address in the first 16 columns to that in others.
    static DEVICE u32 at_step(u32 address, u32 step) {
        return (address ^ step % 4 * 2 * CHUNK) + step / 4 * PANEL_BYTES;
    }

    // A lane's offset for 16 rows as an MMA's left operand, or as its result.
    static DEVICE u32 lane_offset(u32 row) { return offset(row + lane_index() % 16, lane_index() / 16); }
};

// The results pass through the rows that the warp's queries had at `queries`, to leave as whole lines.
template <class Config>
DEVICE void store_results(const Work& work, const QueryTile& tile, i32 row, const Softmax<Config>& softmax,
                          const f32 (&totals)[Config::head_size / 2], u32 queries) {
    using Staging = Panels<Config::tile_rows>;
    f32 sums[2], reciprocals[2];
    UNROLL for (u32 half = 0; half < 2; ++half) {
        sums[half] = across_row(softmax.sum[half], [](f32 a, f32 b) { return a + b; });
        reciprocals[half] = sums[half] == 0.0f ? 0.0f : __fdividef(1.0f, sums[half]);
    }
    u32 lane_address = queries + Staging::lane_offset(row);
    UNROLL for (u32 step = 0; step < Config::head_size / MMA_DEPTH; ++step) {
        u32 words[4];
        UNROLL for (u32 i = 0; i < 4; ++i)
            words[i] = pack_pair<typename Config::Element>(
                totals[8 * step + 2 * i] * reciprocals[i % 2], totals[8 * step + 2 * i + 1] * reciprocals[i % 2]);
        if constexpr (Config::is_portable) {
            u32 address = queries + Staging::offset(row + lane_row(), 2 * step) + lane_col() * 2;
            UNROLL for (u32 i = 0; i < 4; ++i)
                store_shared((address ^ i / 2 * Staging::CHUNK) + i % 2 * 8 * Staging::LINE, words[i]);
        } else {
            store_matrices(Staging::at_step(lane_address, step), words);
        }
    }
    __syncwarp();

    // The first two lanes of a row's four take one of its halves each.
    u32 half = lane_index() % 4;
    i32 own_row = row + lane_row() + 8 * half;
    if (work.lse.address != 0 && half < 2 && own_row < tile.rows) {
        f32 largest = half ? softmax.largest[1] : softmax.largest[0], logarithm = __log2f(half ? sums[1] : sums[0]);
        *global_pointer<f32>(row_address(work.lse, tile.batch, tile.head, tile.row + own_row)) =
            __fmaf_rn(largest, work.log2_scale, logarithm) * work.lse_factor;
    }

    constexpr u32 CHUNK_COLS = 8, ROW_CHUNKS = Config::head_size / CHUNK_COLS, ROWS_AT_ONCE = WARP_SIZE / ROW_CHUNKS;
    u32 chunk = lane_index() % ROW_CHUNKS;
    i32 first = row + lane_index() / ROW_CHUNKS;
    u64 target =
        row_address(work.out, tile.batch, tile.head, tile.row + first) + chunk * CHUNK_COLS * work.out.col_bytes;
    if (work.out_has_vectors) {
        int4 pieces[WARP_ROWS / ROWS_AT_ONCE];
        UNROLL for (u32 down = 0; down < WARP_ROWS; down += ROWS_AT_ONCE)
            pieces[down / ROWS_AT_ONCE] = load_shared_i32x4(queries + Staging::offset(first + down, chunk));
        UNROLL for (u32 down = 0; down < WARP_ROWS; down += ROWS_AT_ONCE, target += ROWS_AT_ONCE * work.out.row_bytes)
            if (first + i32(down) < tile.rows) *global_pointer<int4>(target) = pieces[down / ROWS_AT_ONCE];
        return;
    }
    NO_UNROLL for (i32 at = first; at < smaller<i32>(tile.rows, row + WARP_ROWS); at += ROWS_AT_ONCE) {
        int4 piece = load_shared_i32x4(queries + Staging::offset(at, chunk));
        i32 pairs[] = {piece.x, piece.y, piece.z, piece.w};
        u64 address = target;
        UNROLL for (u32 col = 0; col < CHUNK_COLS; ++col, address += work.out.col_bytes)
            *global_pointer<u16>(address) = pairs[col / 2] >> col % 2 * 16;
        target += ROWS_AT_ONCE * work.out.row_bytes;
    }
}
