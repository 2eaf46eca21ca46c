// The portable kernel for caches, packed heads and split keys. Its blocks are persistent, and each warp has 16 rows.
// For latent keys all warps have the same rows and scores, and a quarter of the columns of their results.
#pragma once
#include "attention/early_prefetch.cuh"
#include "attention/sm80_products.cuh"

template <class Config> struct PortableGathering {
    using Rows = Gatherer<Config, Config::threads>;
    using Operand = Panels<Config::tile_keys>;
    static constexpr u32 WARPS = Config::threads / WARP_SIZE;
    static constexpr u32 VALUE_COLS = Config::value_size / (Config::is_latent ? WARPS : 1);
    static constexpr u32 QUERY_BYTES = Panels<Config::tile_rows>::bytes(Config::head_size);
    static constexpr u32 KEY_BYTES = Operand::bytes(Config::head_size);
    // Two pairs of keys and values follow the queries.
    static constexpr u32 PAIR_BYTES = KEY_BYTES + (Config::is_latent ? 0 : Operand::bytes(Config::value_size));
    static constexpr u32 SCALES = QUERY_BYTES + 2 * PAIR_BYTES, SCRATCH = SCALES + 2 * Rows::SCALE_BYTES;
    static_assert(SCRATCH + Schedule<Config>::SCRATCH_BYTES == Config::shared_bytes);

    u32 shared;
    Rows rows{threadIdx.x};

    DEVICE u32 pair(u32 turn) const { return shared + QUERY_BYTES + turn * PAIR_BYTES; }
    DEVICE u32 scales(u32 turn) const { return shared + SCALES + turn * Rows::SCALE_BYTES; }

    // Starts on one step's keys and values, and gives the next one's entry in the table.
    DEVICE i32 copy_pair(const Parameters& parameters, const QueryTile& tile, i32 key, i32 entry, u32 turn) const {
        KeyPlace place = rows.place(parameters.work, tile, key, entry);
        if constexpr (Config::is_latent) {
            rows.copy_latent(parameters, Rows::latent_source(parameters, place), pair(turn), scales(turn));
        } else {
            u32 head = Rows::key_head(parameters.work, tile);
            rows.template copy<Config::head_size>(
                parameters, pair(turn), Rows::source(parameters, parameters.key, head, place));
            rows.template copy<Config::value_size>(
                parameters, pair(turn) + KEY_BYTES, Rows::source(parameters, parameters.value, head, place));
        }
        return rows.look_up(parameters.work, tile, key + Config::tile_keys);
    }

    DEVICE void finish_pair(u32 turn) const {
        wait_for_own_copies();
        if constexpr (Config::is_latent) {
            rows.template widen_latent<2>(pair(turn), scales(turn));
        } else {
            rows.template widen<Config::head_size, 2>(pair(turn));
            rows.template widen<Config::value_size, 2>(pair(turn) + KEY_BYTES);
        }
    }

    DEVICE void attend(const Parameters& parameters, const QueryTile& tile) const {
        const Work& work = parameters.work;
        i32 entry = rows.look_up(work, tile, tile.key_begin);
        rows.template copy_queries<Config::tile_rows>(parameters, tile, 0, shared);
        entry = copy_pair(parameters, tile, tile.key_begin, entry, 0);
        finish_pair(0);
        __syncthreads();

        i32 row = Config::is_latent ? 0 : warp_index() * WARP_ROWS;
        u32 first_col = Config::is_latent ? warp_index() * VALUE_COLS : 0;
        u32 query_address = shared + Panels<Config::tile_rows>::lane_offset(row), turn = 0;
        u32 values = Config::is_latent ? Operand::bytes(first_col) : KEY_BYTES;
        WarpAttention<Config, 1, VALUE_COLS> own;
        own.begin(query_address);
        NO_UNROLL for (i32 key = tile.key_begin; key < tile.key_end; key += Config::tile_keys, turn ^= 1) {
            bool has_next = key + i32(Config::tile_keys) < tile.key_end;
            if (has_next) entry = copy_pair(parameters, tile, key + Config::tile_keys, entry, turn ^ 1);
            i32 slot = Config::is_sparse ? Rows::Finder::look_up(work, tile, key + lane_index()) : 0;
            if (row < tile.rows) {
                own.step(query_address, pair(turn), pair(turn) + values, work.log2_scale, [&](auto& scores, u32) {
                    if constexpr (Config::is_sparse)
                        Softmax<Config>::mask_absent(scores, work, Rows::Finder::is_slot(work, slot));
                    else Softmax<Config>::mask(scores, work, tile, row, key);
                });
            }
            if (has_next) finish_pair(turn ^ 1);
            __syncthreads();
        }
        store_results<Config>(work, tile, row, first_col, own.softmax[0].summed(), own.totals[0]);
    }
};

template <class Config> DEVICE void portable_gathering_attention(const Parameters& parameters) {
    PortableGathering<Config> block{dynamic_shared_base()};
    Schedule<Config> schedule = begin_gathering<Config>(parameters, block.shared + block.SCRATCH);
    if (threadIdx.x == 0) schedule.clear_notes(parameters.work);
    NO_UNROLL while (true) {
        QueryTile tile = schedule.next(parameters.work, threadIdx.x == 0);
        __syncwarp();
        if (tile.rows == 0) return;
        block.attend(parameters, tile);
    }
}
