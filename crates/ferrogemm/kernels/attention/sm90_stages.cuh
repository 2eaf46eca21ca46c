// The Hopper kernel's shared memory, and the producer warp that fills it by TMA.
#pragma once
#include "attention/results.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "common/ring.cuh"

// One ring holds tiles of queries with their descriptions. The other holds keys and values in the
// order of their use, where each tile of values comes after the next tile of keys.
template <class Config> struct AttentionStages {
    static constexpr u32 QUERY_SLOTS = 2, CONSUMER_WARPS = Config::tile_rows / WARP_ROWS;
    static constexpr u32 ROW_BYTES = Config::head_size * sizeof(typename Config::Element);
    static constexpr u32 QUERY_BYTES = Config::tile_rows * ROW_BYTES, STAGE_BYTES = Config::tile_keys * ROW_BYTES,
                         NOTE_BYTES = 32;
    static constexpr u32 STAGES = QUERY_SLOTS * QUERY_BYTES, NOTES = STAGES + Config::stages * STAGE_BYTES;
    static constexpr u32 QUERY_RING = NOTES + QUERY_SLOTS * NOTE_BYTES,
                         STAGE_RING = QUERY_RING + Ring<QUERY_SLOTS>::BYTES;
    static constexpr u32 PRODUCER_BARRIER = STAGE_RING + Ring<Config::stages>::BYTES;
    static_assert(PRODUCER_BARRIER + Barrier::BYTES == Config::shared_bytes);

    u32 shared;
    Ring<QUERY_SLOTS> queries{shared + QUERY_RING};
    Ring<Config::stages> operands{shared + STAGE_RING};

    DEVICE void init() const {
        queries.init(1, CONSUMER_WARPS);
        operands.init(1, CONSUMER_WARPS);
        producer_barrier().init(1);
    }

    DEVICE u32 query_address(u32 slot) const { return shared + slot * QUERY_BYTES; }
    DEVICE u32 operand_address() const { return shared + STAGES + operands.slot * STAGE_BYTES; }
    DEVICE Barrier producer_barrier() const { return {shared + PRODUCER_BARRIER}; }

    DEVICE void describe(const QueryTile& tile) const {
        u32 note = shared + NOTES + queries.slot * NOTE_BYTES;
        store_shared(note, tile.batch, tile.head, tile.row, tile.first_key);
        store_shared(note + 16, tile.rows, tile.keys, tile.reach, 0);
    }

    // A tile without rows follows the last.
    DEVICE QueryTile tile(u32 slot) const {
        u32 note = shared + NOTES + slot * NOTE_BYTES;
        int4 place = load_shared_i32x4(note), extent = load_shared_i32x4(note + 16);
        return {place.x, place.y, place.z, uniform(extent.x), place.w, uniform(extent.y), uniform(extent.z)};
    }

    // Where the tile's steps through the keys end. It takes one even if it sees none.
    static DEVICE i32 key_end(const QueryTile& tile) { return larger(tile.visible(tile.rows - 1), 1); }
};

template <class Config> struct AttentionProducer {
    using Stages = AttentionStages<Config>;
    static constexpr u32 PANELS = Stages::ROW_BYTES / LINE_BYTES;

    struct Place { i32 row, head, batch; };

    const Parameters& parameters;
    Stages stages;
    u32 own_parity = 0;

    template <u32 ROWS>
    static DEVICE void load(u32 address, const TensorMap& map, Broadcast steps, Place at, Barrier full) {
        full.arrive_expecting(ROWS * Stages::ROW_BYTES);
        UNROLL for (u32 panel = 0; panel < PANELS; ++panel)
            tma_load_4d(address + panel * Panels<ROWS>::PANEL_BYTES, &map,
                        {i32(panel * Config::head_size / PANELS), at.row, at.head * steps.head}, at.batch * steps.batch,
                        full);
    }

    DEVICE void load_queries(const QueryTile& tile) {
        stages.queries.wait_until_empty();
        // Results have passed through this slot. In a consumer, the fence would wait for their global stores.
        fence_async_proxy();
        if (elect_one()) {
            stages.describe(tile);
            Barrier full = stages.queries.full_barrier();
            if (tile.rows == 0) full.arrive();
            else
                load<Config::tile_rows>(stages.query_address(stages.queries.slot), parameters.query_map,
                                        parameters.query_steps, {tile.row, tile.head, tile.batch}, full);
        }
        __syncwarp();
        stages.queries.advance();
    }

    DEVICE void load_operand(const TensorMap& map, Broadcast steps, Place at, Barrier full) {
        stages.operands.wait_until_empty();
        if (elect_one()) load<Config::tile_keys>(stages.operand_address(), map, steps, at, full);
        __syncwarp();
    }

    DEVICE void load_keys(Place at) {
        load_operand(parameters.key_map, parameters.key_steps, at, stages.operands.full_barrier());
        stages.operands.advance();
    }

    // What follows a varlen sequence may be NaN, which a weight of zero would not hide.
    DEVICE void load_values(Place at, i32 live_rows) {
        bool has_strangers = live_rows < i32(Config::tile_keys) && at.row + live_rows < parameters.mapped_keys;
        Barrier full = stages.operands.full_barrier();
        load_operand(parameters.value_map, parameters.value_steps, at,
                     has_strangers ? stages.producer_barrier() : full);
        if (has_strangers) {
            stages.producer_barrier().wait(own_parity);
            own_parity ^= 1;
            constexpr u32 PANEL_BYTES = Panels<Config::tile_keys>::PANEL_BYTES;
            NO_UNROLL for (u32 offset = live_rows * LINE_BYTES + lane_index() * 16; offset < PANEL_BYTES;
                           offset += WARP_SIZE * 16) {
                UNROLL for (u32 panel = 0; panel < PANELS; ++panel)
                    store_shared(stages.operand_address() + panel * PANEL_BYTES + offset, 0, 0, 0, 0);
            }
            fence_async_proxy();
            __syncwarp();
            if (elect_one()) full.arrive();
        }
        stages.operands.advance();
    }

    DEVICE void run() {
        Place owed{};
        i32 owed_rows = -1;
        u32 is_paired = parameters.is_paired;
        NO_UNROLL for (u32 step = 0; (step >> is_paired) * gridDim.x < parameters.units; ++step) {
            // Rounds go to and fro, so the block with the longest tile of one has the shortest of the next.
            u32 round = step >> is_paired,
                unit = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
            QueryTile tile = find_tile<Config::tile_rows>(parameters.work, unit, is_paired, step & is_paired);
            if (tile.rows == 0) continue;
            // This late, the first tile is found while the previous kernel ends.
            wait_for_previous_kernel();
            allow_next_kernel();
            load_queries(tile);
            // GQA: a group of query heads shares one head of keys and values.
            i32 head = u32(tile.head) / parameters.work.group;
            NO_UNROLL for (i32 key = 0; key < Stages::key_end(tile); key += Config::tile_keys) {
                Place at{tile.first_key + key, head, tile.batch};
                load_keys(at);
                if (owed_rows >= 0) load_values(owed, owed_rows);
                owed = at;
                owed_rows = tile.keys - key;
            }
        }
        if (owed_rows >= 0) load_values(owed, owed_rows);
        load_queries({});
    }
};
