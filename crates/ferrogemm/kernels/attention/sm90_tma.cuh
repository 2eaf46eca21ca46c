// The producer of the Hopper kernel for keys that lie in rows: one warp, which loads by TMA.
#pragma once
#include "attention/sm90_stages.cuh"

template <class Config> struct TmaProducer {
    using Stages = AttentionStages<Config>;
    static constexpr u32 QUERY_ARRIVALS = 1, OPERAND_ARRIVALS = 1, WARPS = 1;

    struct Origin { i32 row, head, batch; };

    const Parameters& parameters;
    Stages stages;
    u32 own_parity = 0;

    DEVICE TmaProducer(const Parameters& parameters, Stages stages) : parameters(parameters), stages(stages) {
        if (warp_index() == Stages::CONSUMER_WARPS && elect_one()) {
            prefetch_map(&parameters.query_map);
            prefetch_map(&parameters.key_map);
            prefetch_map(&parameters.value_map);
        }
    }

    template <u32 ROWS, u32 COLS>
    static DEVICE void load(u32 address, const TensorMap& map, Broadcast steps, Origin at, Barrier full) {
        full.arrive_expecting(Panels<ROWS>::bytes(COLS));
        UNROLL for (u32 panel = 0; panel * PANEL_COLS < COLS; ++panel)
            tma_load_4d(address + panel * Panels<ROWS>::PANEL_BYTES, &map,
                        {i32(panel * PANEL_COLS), at.row, at.head * steps.head}, at.batch * steps.batch, full,
                        l2_policy(false));
    }

    DEVICE void load_queries(const QueryTile& tile) {
        stages.queries.wait_until_empty();
        // Results have passed through this slot. In a consumer, the fence would wait for their global stores.
        fence_async_proxy();
        if (elect_one()) {
            tile.store(stages.note(stages.queries.slot));
            Barrier full = stages.queries.full_barrier();
            if (tile.rows == 0) full.arrive();
            else
                load<Config::tile_rows, Config::head_size>(
                    stages.query_address(stages.queries.slot), parameters.query_map, parameters.query_steps,
                    {tile.token, tile.head, tile.batch}, full);
        }
        __syncwarp();
        stages.queries.advance();
    }

    template <u32 COLS> DEVICE void load_operand(const TensorMap& map, Broadcast steps, Origin at, Barrier full) {
        stages.operands.wait_until_empty();
        if (elect_one()) load<Config::tile_keys, COLS>(stages.operand_address(), map, steps, at, full);
        __syncwarp();
    }

    DEVICE void load_keys(Origin at) {
        load_operand<Config::head_size>(parameters.key_map, parameters.key_steps, at, stages.operands.full_barrier());
        stages.operands.advance();
    }

    // What follows a varlen sequence may be NaN, which a weight of zero would not hide.
    DEVICE void load_values(Origin at, i32 live_rows) {
        bool has_strangers = live_rows < i32(Config::tile_keys) && at.row + live_rows < parameters.mapped_keys;
        Barrier full = stages.operands.full_barrier();
        load_operand<Config::value_size>(
            parameters.value_map, parameters.value_steps, at, has_strangers ? stages.producer_barrier() : full);
        if (has_strangers) {
            stages.producer_barrier().wait(own_parity);
            own_parity ^= 1;
            constexpr u32 PANEL_BYTES = Panels<Config::tile_keys>::PANEL_BYTES;
            NO_UNROLL for (u32 offset = live_rows * LINE_BYTES + lane_index() * 16; offset < PANEL_BYTES;
                           offset += WARP_SIZE * 16) {
                UNROLL for (u32 panel = 0; panel * PANEL_COLS < Config::value_size; ++panel)
                    store_shared(stages.operand_address() + panel * PANEL_BYTES + offset, 0, 0, 0, 0);
            }
            fence_async_proxy();
            __syncwarp();
            if (elect_one()) full.arrive();
        }
        stages.operands.advance();
    }

    DEVICE void run() {
        Origin owed{};
        i32 owed_rows = -1;
        NO_UNROLL for (u32 step = 0; Dealing<Config>::has_step(parameters.work, step); ++step) {
            QueryTile tile = Dealing<Config>::tile_at(parameters.work, step);
            if (tile.rows == 0) continue;
            // This late, the first tile is found while the previous kernel ends.
            wait_for_previous_kernel();
            allow_next_kernel();
            load_queries(tile);
            // GQA: a group of query heads shares one head of keys and values.
            i32 head = u32(tile.head) / parameters.work.group;
            NO_UNROLL for (i32 key = tile.key_begin; key < tile.key_end; key += Config::tile_keys) {
                Origin at{tile.first_key + smaller(key, tile.keys), head, tile.batch};
                load_keys(at);
                if (owed_rows >= 0) load_values(owed, owed_rows);
                owed = at;
                owed_rows = larger(tile.keys - key, 0);
            }
        }
        if (owed_rows >= 0) load_values(owed, owed_rows);
        load_queries({});
    }
};
