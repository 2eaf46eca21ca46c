// The indexer's products on Blackwell. A stage of 128 keys fills the lanes of an accumulator in TMEM. The
// loaders and the arithmetic are those of the other paths.
#pragma once
#include "indexer/scores.cuh"
#include "common/tmem_accumulators.cuh"

// One warpgroup's ring of accumulators.
template <class Config> struct TmemScores {
    static constexpr u32 COLS = Config::mma_rows * Config::heads, SLOTS = 2,
                         SLOT_COLUMNS = Config::tmem_columns / (SLOTS * Config::warpgroups);
    static constexpr u32 BARRIERS = SharedLayout<Config>::END,
                         TMEM_ADDRESS = BARRIERS + Config::warpgroups * Ring<SLOTS>::BYTES;
    static_assert(Config::stage_keys == TMEM_LANES && COLS <= SLOT_COLUMNS && TMEM_ADDRESS + 8 == Config::shared_bytes);
    // A warp has 32 keys of each stage, and takes them as two slabs.
    static constexpr u32 SLAB_KEYS = 16;

    Accumulators<SLOTS, SLOT_COLUMNS> products;

    DEVICE TmemScores(u32 shared, u32 first_column, u32 warpgroup)
        : products(shared + BARRIERS + warpgroup * Ring<SLOTS>::BYTES,
                   first_column + warpgroup * SLOTS * SLOT_COLUMNS) {}

    // Called by all threads, in place of the barrier that ends a block's set-up. Returns the first column.
    static DEVICE u32 set_up(u32 shared, bool is_mma_warp) {
        if (is_mma_warp && elect_one()) {
            UNROLL for (u32 warpgroup = 0; warpgroup < Config::warpgroups; ++warpgroup)
                TmemScores(shared, 0, warpgroup).products.init(WARPGROUP_WARPS);
            publish_barriers();
        }
        __syncwarp();
        return share_tmem<1>(is_mma_warp, shared + TMEM_ADDRESS, Config::tmem_columns);
    }

    DEVICE void multiply(u32 keys, u32 queries) {
        products.wait_until_empty();
        tcgen05_fence_after_sync();
        if (elect_one()) {
            UNROLL for (u32 step = 0; step < Config::head_size / MMA_K_BYTES; ++step)
                tcgen05_mma<1, e4m3>(products.address(), operand_descriptor<e4m3, true>(keys, step),
                                     operand_descriptor<e4m3, true>(queries, step),
                                     shape_with_cols(Config::instruction_descriptor, COLS), step > 0);
            arrive_after_products<1>(products.full_barrier());
        }
        __syncwarp();
        products.advance();
    }

    DEVICE void score_stage(const Parameters& parameters, Scorer<Config>& scorer, const KeyStages<Config>& stages,
                            u32 to_next_stage) {
        u32 first_lane = uniform(threadIdx.x % TMEM_LANES);
        products.wait_until_full();
        UNROLL for (u32 slab = 0; slab < 2; ++slab) {
            f32 values[COLS / 2];
            load_accumulators<COLS>(values, products.address(first_lane + slab * SLAB_KEYS));
            scorer.store(parameters);
            scorer.move_on(parameters, slab == 0 ? to_next_stage : SLAB_KEYS, stages.scales() + slab * SLAB_KEYS * 4);
            wait_for_accumulators(values);
            if (slab == 1) {
                products.release();
                stages.release();
            }
            scorer.sum_heads(values);
        }
        products.advance();
    }
};

// The MMA warp frees no slot or stage: none is freed before a product from it has been read.
template <class Config>
DEVICE void issue_products(QuerySlots<Config> slots, KeyStages<Config> stages, u32 first_column) {
    static_assert(Config::warpgroups == 2);
    TmemScores<Config> rings[] = {{stages.shared(), first_column, 0}, {stages.shared(), first_column, 1}};
    NO_UNROLL for (;; slots.advance()) {
        slots.wait_until_full();
        Tile tile = slots.read();
        if (tile.rows == 0) break;
        NO_UNROLL for (i32 key = tile.first_key; key < tile.end_key; key += Config::stage_keys, stages.advance()) {
            stages.wait_until_full();
            if constexpr (Config::box_keys == 0) fence_async_proxy();
            UNROLL for (u32 warpgroup = 0; warpgroup < Config::warpgroups; ++warpgroup) {
                u32 first_row = Config::splits_keys ? 0 : warpgroup * Config::mma_rows;
                if (Config::splits_keys ? stages.slot % Config::warpgroups == warpgroup : first_row < tile.rows)
                    rings[warpgroup].multiply(stages.keys(), slots.queries(first_row));
            }
        }
    }
    UNROLL for (auto& ring : rings)
        ring.products.wait_until_all_are_empty();
    free_tmem<1>(first_column, Config::tmem_columns);
}
