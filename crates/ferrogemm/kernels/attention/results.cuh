// Attention's epilogue: normalises and stores a warp's 16 rows, and their log-sum-exp (LSE).
#pragma once
#include "attention/panels.cuh"
#include "attention/parts.cuh"
#include "attention/softmax.cuh"
#include "common/quad.cuh"
#include "ptx/tma.cuh"

// Takes in the sink, stores the LSE if told to, and gives the factor of the row's totals.
template <class Config>
DEVICE f32 finish_row(const Work& work, i32 batch, QueryRow row, f32 largest, f32 sum, bool stores_lse) {
    constexpr f32 LOG2_E = 1.4426950408889634f;
    f32 share = 1.0f, top = __fmul_rn(largest, work.log2_scale), sink = hidden();
    if (work.sinks.address != 0) {
        u64 address = work.sinks.address + row.head * work.sinks.col_bytes;
        sink = work.sinks_are_f32 ? *global_pointer<f32>(address)
                                  : to_f32(*global_pointer<typename Config::Element>(address));
    }
    if (sink != hidden()) {
        sink = __fmul_rn(sink, LOG2_E);
        f32 lesser = fast_exp2(-fabsf(top - sink));
        if (top >= sink) {
            sum += lesser;
        } else {
            share = lesser;
            sum = __fmaf_rn(sum, lesser, 1.0f);
            top = sink;
        }
    }
    if (stores_lse && work.lse.address != 0)
        *global_pointer<f32>(row_address(work.lse, batch, row.head, row.token)) =
            __fadd_rn(top, __log2f(sum)) * work.lse_factor;
    return sum == 0.0f ? 0.0f : __fdividef(share, sum) * work.value_scale;
}

// For rows that are no runs of aligned vectors.
template <u32 PAIRS> DEVICE void store_elements(const Work& work, u64 address, const u32 (&pairs)[PAIRS]) {
    UNROLL for (u32 col = 0; col < 2 * PAIRS; ++col, address += work.out.col_bytes)
        *global_pointer<u16>(address) = pairs[col / 2] >> col % 2 * 16;
}

// Stores the columns from `first_col` on, straight from registers. `softmax` is summed.
template <class Config, u32 TOTALS>
DEVICE void store_results(const Work& work, const QueryTile& tile, i32 row, u32 first_col,
                          const Softmax<Config>& softmax, const f32 (&totals)[TOTALS]) {
    UNROLL for (u32 half = 0; half < 2; ++half) {
        if (row + i32(8 * half) >= tile.rows) return;
        i32 own_row = row + lane_row() + 8 * half;
        bool is_live = own_row < tile.rows, leads = is_live && lane_col() == 0 && first_col == 0;
        if (Config::gathers && tile.part != WHOLE) {
            if (leads) *part_softmax(work.split, tile.part, own_row) = {softmax.largest[half], softmax.sum[half]};
            u64 target = part_totals<Config>(work.split, tile.part, own_row) + (first_col + lane_col()) * sizeof(f32);
            UNROLL for (u32 i = 2 * half; i < TOTALS; i += 4)
                if (is_live) *global_pointer<float2>(target + value_col(i) * sizeof(f32)) = {totals[i], totals[i + 1]};
            continue;
        }
        QueryRow at = Tiles<Config>::locate(work, tile, smaller(own_row, tile.rows - 1));
        f32 factor = finish_row<Config>(work, tile.batch, at, softmax.largest[half], softmax.sum[half], leads);
        // The four lanes of a row trade pairs, so that each has eight neighbours.
        u64 target = row_address(work.out, tile.batch, at.head, at.token)
                     + (first_col + lane_index() % QUAD * 8) * work.out.col_bytes;
        UNROLL for (u32 first = 2 * half; first < TOTALS; first += 4 * QUAD, target += 8 * QUAD * work.out.col_bytes) {
            u32 words[QUAD];
            UNROLL for (u32 i = 0; i < QUAD; ++i)
                words[i] = pack_pair<typename Config::Element>(
                    totals[first + 4 * i] * factor, totals[first + 4 * i + 1] * factor);
            transpose_quad(words, lane_index());
            if (!is_live) continue;
            if (work.out_has_vectors) *global_pointer<uint4>(target) = {words[0], words[1], words[2], words[3]};
            else store_elements(work, target, words);
        }
    }
}

// The results pass through the rows that the warp's queries had at `queries`, to leave as whole lines.
template <class Config, u32 TOTALS>
DEVICE void store_staged_results(const Work& work, const QueryTile& tile, i32 row, const Softmax<Config>& softmax,
                                 const f32 (&totals)[TOTALS], u32 queries) {
    using Staging = Panels<Config::tile_rows>;
    f32 factors[2];
    UNROLL for (u32 half = 0; half < 2; ++half) {
        i32 own_row = row + lane_row() + 8 * half;
        factors[half] =
            finish_row<Config>(work, tile.batch, Tiles<Config>::locate(work, tile, own_row), softmax.largest[half],
                               softmax.sum[half], own_row < tile.rows && lane_col() == 0);
    }
    u32 lane_address = queries + Staging::lane_offset(row);
    UNROLL for (u32 step = 0; step < Config::head_size / MMA_DEPTH; ++step) {
        u32 words[4];
        UNROLL for (u32 i = 0; i < 4; ++i)
            words[i] = pack_pair<typename Config::Element>(
                totals[8 * step + 2 * i] * factors[i % 2], totals[8 * step + 2 * i + 1] * factors[i % 2]);
        if constexpr (Config::is_portable) {
            u32 address = queries + Staging::offset(row + lane_row(), 2 * step) + lane_col() * 2;
            UNROLL for (u32 i = 0; i < 4; ++i)
                store_shared((address ^ i / 2 * Staging::CHUNK) + i % 2 * 8 * Staging::LINE, words[i]);
        } else {
            store_matrices(Staging::at_step(lane_address, step), words);
        }
    }
    __syncwarp();

    constexpr u32 CHUNK_COLS = 8, ROW_CHUNKS = Config::head_size / CHUNK_COLS, ROWS_AT_ONCE = WARP_SIZE / ROW_CHUNKS;
    u32 chunk = lane_index() % ROW_CHUNKS;
    i32 first = row + lane_index() / ROW_CHUNKS;
    u64 target =
        row_address(work.out, tile.batch, tile.head, tile.token + first) + chunk * CHUNK_COLS * work.out.col_bytes;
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
        store_elements(work, target, {u32(piece.x), u32(piece.y), u32(piece.z), u32(piece.w)});
        target += ROWS_AT_ONCE * work.out.row_bytes;
    }
}
