// Attention with `mma.sync`, for GPUs from Ampere on, in the manner of FlashAttention-2. Every warp copies
// and multiplies, and has one or two slabs of 16 rows. The next keys and values arrive while these are used,
// and the blocks that share a multiprocessor hide each other's softmax.
#pragma once
#include "attention/results.cuh"
#include "ptx/mma.cuh"

template <class Config> struct PortableAttention {
    using Element = typename Config::Element;
    using Rows = Softmax<Config>;
    using Queries = Panels<Config::tile_rows>;
    using Operand = Panels<Config::tile_keys>;
    static constexpr u32 SLABS = Config::tile_rows / (Config::threads / WARP_SIZE * WARP_ROWS);
    static constexpr u32 HEAD_STEPS = Config::head_size / MMA_DEPTH, KEY_STEPS = Config::tile_keys / MMA_DEPTH;
    static constexpr u32 ROW_BYTES = Config::head_size * sizeof(Element), ROW_CHUNKS = ROW_BYTES / Operand::CHUNK;
    static constexpr u32 ROWS_AT_ONCE = Config::threads / ROW_CHUNKS, SLAB_BYTES = WARP_ROWS * Operand::LINE;
    static constexpr u32 QUERY_BYTES = Config::tile_rows * ROW_BYTES, OPERAND_BYTES = Config::tile_keys * ROW_BYTES;
    // Two pairs of keys and values follow the queries.
    static constexpr u32 PAIR_BYTES = 2 * OPERAND_BYTES;
    // With large heads, the loop has no register to keep the tile's place in.
    static constexpr u32 HAS_NOTE = Config::head_size == 128, NOTE = QUERY_BYTES + 2 * PAIR_BYTES;
    static_assert(Config::stages == 4 && NOTE + HAS_NOTE * sizeof(int4) == Config::shared_bytes);
    // A thread's chunks then all have the same swizzle.
    static_assert(ROWS_AT_ONCE % 8 == 0);

    Rows softmax[SLABS];
    f32 totals[SLABS][Rows::TOTALS] = {};
    u32 queries[SLABS][HEAD_STEPS][4];

    static DEVICE u64 first_chunk(const HeadsView& view, u32 batch, u32 head, u32 row) {
        return row_address(view, batch, head, row + threadIdx.x / ROW_CHUNKS)
               + threadIdx.x % ROW_CHUNKS * Operand::CHUNK;
    }

    // Unless the tile is whole, rows past the live ones become zeros.
    template <u32 ROWS, bool IS_WHOLE>
    static DEVICE void copy(const Parameters& parameters, u32 target, u64 source, u64 row_bytes, i32 live_rows) {
        target += Panels<ROWS>::offset(threadIdx.x / ROW_CHUNKS, threadIdx.x % ROW_CHUNKS);
        live_rows -= threadIdx.x / ROW_CHUNKS;
        UNROLL for (i32 row = 0; row < i32(ROWS); row += ROWS_AT_ONCE, source += ROWS_AT_ONCE * row_bytes) {
            if constexpr (IS_WHOLE) copy_vector_async(target + row * Operand::LINE, source);
            else
                copy_vector_or_zeros_async(
                    row < live_rows, target + row * Operand::LINE, source, parameters.query.address);
        }
    }

    DEVICE void load_queries(u32 lane_address, u32 step) {
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            load_matrices(queries[slab][step], Queries::at_step(lane_address, step) + slab * SLAB_BYTES);
    }

    DEVICE void score(f32 (&scores)[SLABS][Rows::SCORES], u32 query_address, u32 keys) {
        keys += Operand::offset(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
        UNROLL for (u32 step = 0; step < HEAD_STEPS; ++step) {
            if constexpr (!Config::queries_in_registers) load_queries(query_address, step);
            UNROLL for (u32 part = 0; part < KEY_STEPS; ++part) {
                u32 words[4];
                load_matrices(words, Operand::at_step(keys, step) + part * SLAB_BYTES);
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    multiply(scores[slab] + 8 * part, queries[slab][step], words);
            }
        }
    }

    DEVICE void add_values(const f32 (&scores)[SLABS][Rows::SCORES], u32 values) {
        values += Operand::lane_offset(0);
        UNROLL for (u32 step = 0; step < KEY_STEPS; ++step) {
            u32 weights[SLABS][4];
            UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                Rows::pack(scores[slab], step, weights[slab]);
            UNROLL for (u32 part = 0; part < HEAD_STEPS; ++part) {
                u32 words[4];
                load_matrices_transposed(words, Operand::at_step(values, part) + step * SLAB_BYTES);
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    multiply(totals[slab] + 8 * part, weights[slab], words);
            }
        }
    }

    // Sixteen columns.
    static DEVICE void multiply(f32* sums, const u32 (&left)[4], const u32 (&right)[4]) {
        warp_mma<Element>(sums, left, right[0], right[1]);
        warp_mma<Element>(sums + 4, left, right[2], right[3]);
    }

    DEVICE void attend(const Parameters& parameters, QueryTile tile, u32 shared) {
        const Work& work = parameters.work;
        // GQA: a group of query heads shares one head of keys and values.
        u32 key_head = u32(tile.head) / work.group;
        u64 keys = first_chunk(parameters.key, tile.batch, key_head, tile.first_key);
        u64 values = first_chunk(parameters.value, tile.batch, key_head, tile.first_key);
        auto copy_pair = [&]<bool IS_WHOLE>(u32 target, i32 live_rows) {
            copy<Config::tile_keys, IS_WHOLE>(parameters, target, keys, parameters.key.row_bytes, live_rows);
            copy<Config::tile_keys, IS_WHOLE>(
                parameters, target + OPERAND_BYTES, values, parameters.value.row_bytes, live_rows);
            keys += Config::tile_keys * parameters.key.row_bytes;
            values += Config::tile_keys * parameters.value.row_bytes;
        };
        u64 first_query = first_chunk(parameters.query, tile.batch, tile.head, tile.row);
        copy<Config::tile_rows, false>(parameters, shared, first_query, parameters.query.row_bytes, tile.rows);
        copy_pair.template operator()<false>(shared + QUERY_BYTES, tile.keys);
        if (HAS_NOTE && threadIdx.x == 0) store_shared(shared + NOTE, tile.batch, tile.head, tile.row, tile.rows);
        wait_for_own_copies();
        __syncthreads();

        i32 row = warp_index() * SLABS * WARP_ROWS, key_end = tile.visible(tile.rows - 1);
        i32 own_key_end = row < tile.rows ? tile.visible(row + SLABS * WARP_ROWS - 1) : 0;
        u32 query_address = shared + Queries::lane_offset(row);
        if constexpr (Config::queries_in_registers) {
            UNROLL for (u32 step = 0; step < HEAD_STEPS; ++step)
                load_queries(query_address, step);
        }
        NO_UNROLL for (i32 key = 0; key < key_end; key += Config::tile_keys) {
            u32 turn = u32(key) / Config::tile_keys % 2, pair = shared + QUERY_BYTES + turn * PAIR_BYTES;
            if (i32 next = key + Config::tile_keys; next < key_end) {
                u32 other = shared + QUERY_BYTES + (turn ^ 1) * PAIR_BYTES;
                if (tile.keys - next >= i32(Config::tile_keys)) copy_pair.template operator()<true>(other, 0);
                else copy_pair.template operator()<false>(other, tile.keys - next);
            }
            if (key < own_key_end) {
                f32 scores[SLABS][Rows::SCORES] = {};
                score(scores, query_address, pair);
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    Rows::mask(scores[slab], tile, row + slab * WARP_ROWS, key);
                f32 shrinkage[SLABS][2];
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    softmax[slab].raise_maximum(scores[slab], work.log2_scale, shrinkage[slab]);
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    Rows::shrink(totals[slab], shrinkage[slab]);
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    softmax[slab].weigh(scores[slab], work.log2_scale);
                add_values(scores, pair + OPERAND_BYTES);
            }
            wait_for_own_copies();
            __syncthreads();
        }
        if constexpr (HAS_NOTE) {
            int4 place = load_shared_i32x4(shared + NOTE);
            tile = {place.x, place.y, place.z, place.w};
        }
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            store_results<Config>(work, tile, row + slab * WARP_ROWS, softmax[slab], totals[slab], shared);
    }
};

template <class Config> DEVICE void portable_attention(const Parameters& parameters) {
    u32 shared = dynamic_shared_base();
    QueryTile tile = find_tile<Config::tile_rows>(parameters.work, blockIdx.x, false, 0);
    wait_for_previous_kernel();
    allow_next_kernel();
    if (tile.rows > 0) PortableAttention<Config>().attend(parameters, tile, shared);
}
