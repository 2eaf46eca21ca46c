// Attention with `mma.sync`, for GPUs from Ampere on, in the manner of FlashAttention-2. Every warp copies
// and multiplies, and has one or two slabs of 16 rows. The next keys and values arrive while these are used,
// and the blocks that share a multiprocessor hide each other's softmax.
#pragma once
#include "attention/dealing.cuh"
#include "attention/sm80_products.cuh"

template <class Config> struct PortableAttention {
    using Element = typename Config::Element;
    using Rows = Softmax<Config>;
    using Queries = Panels<Config::tile_rows>;
    using Operand = Panels<Config::tile_keys>;
    static constexpr u32 SLABS = Config::tile_rows / (Config::threads / WARP_SIZE * WARP_ROWS);
    static constexpr u32 ROW_BYTES = Config::head_size * sizeof(Element), ROW_CHUNKS = ROW_BYTES / Operand::CHUNK;
    static constexpr u32 ROWS_AT_ONCE = Config::threads / ROW_CHUNKS;
    static constexpr u32 QUERY_BYTES = Config::tile_rows * ROW_BYTES, OPERAND_BYTES = Config::tile_keys * ROW_BYTES;
    // Two pairs of keys and values follow the queries.
    static constexpr u32 PAIR_BYTES = 2 * OPERAND_BYTES;
    // With large heads, the loop has no register to keep the tile's place in.
    static constexpr u32 HAS_NOTE = Config::head_size == 128, NOTE = QUERY_BYTES + 2 * PAIR_BYTES;
    static_assert(Config::stages == 4 && NOTE + HAS_NOTE * sizeof(int4) == Config::shared_bytes);
    // A thread's chunks then all have the same swizzle.
    static_assert(ROWS_AT_ONCE % 8 == 0);

    WarpAttention<Config, SLABS, Config::value_size> own;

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

    DEVICE void attend(const Parameters& parameters, QueryTile tile, u32 shared) {
        const Work& work = parameters.work;
        // GQA: a group of query heads shares one head of keys and values.
        u32 key_head = u32(tile.head) / work.group;
        i32 key_begin = Config::has_window ? tile.key_begin : 0;
        u64 keys = first_chunk(parameters.key, tile.batch, key_head, tile.first_key + key_begin);
        u64 values = first_chunk(parameters.value, tile.batch, key_head, tile.first_key + key_begin);
        auto copy_pair = [&]<bool IS_WHOLE>(u32 target, i32 live_rows) {
            copy<Config::tile_keys, IS_WHOLE>(parameters, target, keys, parameters.key.row_bytes, live_rows);
            copy<Config::tile_keys, IS_WHOLE>(
                parameters, target + OPERAND_BYTES, values, parameters.value.row_bytes, live_rows);
            keys += Config::tile_keys * parameters.key.row_bytes;
            values += Config::tile_keys * parameters.value.row_bytes;
        };
        u64 first_query = first_chunk(parameters.query, tile.batch, tile.head, tile.token);
        copy<Config::tile_rows, false>(parameters, shared, first_query, parameters.query.row_bytes, tile.rows);
        copy_pair.template operator()<false>(shared + QUERY_BYTES, tile.keys - key_begin);
        if (HAS_NOTE && threadIdx.x == 0) store_shared(shared + NOTE, tile.batch, tile.head, tile.token, tile.rows);
        wait_for_own_copies();
        __syncthreads();

        i32 row = warp_index() * SLABS * WARP_ROWS, key_end = Tiles<Config>::visible_end(work, tile, tile.rows - 1);
        i32 own_key_end = row < tile.rows ? Tiles<Config>::visible_end(work, tile, row + SLABS * WARP_ROWS - 1) : 0;
        u32 query_address = shared + Queries::lane_offset(row);
        own.begin(query_address);
        NO_UNROLL for (i32 key = key_begin; key < key_end; key += Config::tile_keys) {
            u32 turn = u32(key - key_begin) / Config::tile_keys % 2, pair = shared + QUERY_BYTES + turn * PAIR_BYTES;
            if (i32 next = key + Config::tile_keys; next < key_end) {
                u32 other = shared + QUERY_BYTES + (turn ^ 1) * PAIR_BYTES;
                if (tile.keys - next >= i32(Config::tile_keys)) copy_pair.template operator()<true>(other, 0);
                else copy_pair.template operator()<false>(other, tile.keys - next);
            }
            if (key < own_key_end) {
                own.step(query_address, pair, pair + OPERAND_BYTES, work.log2_scale,
                         [&](auto& scores, u32 slab) { Rows::mask(scores, work, tile, row + slab * WARP_ROWS, key); });
            }
            wait_for_own_copies();
            __syncthreads();
        }
        if constexpr (HAS_NOTE) {
            int4 place = load_shared_i32x4(shared + NOTE);
            tile = {place.x, place.y, place.z, 0, place.w};
        }
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            store_staged_results<Config>(
                work, tile, row + slab * WARP_ROWS, own.softmax[slab].summed(), own.totals[slab], shared);
    }
};

template <class Config> DEVICE void portable_attention(const Parameters& parameters) {
    u32 shared = dynamic_shared_base();
    QueryTile tile = Dealing<Config>::find_tile(parameters.work, blockIdx.x, false, 0);
    wait_for_previous_kernel();
    allow_next_kernel();
    if (tile.rows > 0) PortableAttention<Config>().attend(parameters, tile, shared);
}
