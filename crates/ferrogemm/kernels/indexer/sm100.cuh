// The indexer's products on Blackwell. A stage of 128 keys fills the lanes of an accumulator. The
// loaders and the arithmetic are those of the other paths.
#pragma once
#include "indexer/scores.cuh"
#include "common/tmem_accumulators.cuh"

// One warpgroup's ring of accumulators.
template <class K> struct TensorScores {
    static constexpr u32 COLS = K::mma_rows * K::heads, SLOTS = 2, SLOT_COLUMNS = K::tensor_columns / (SLOTS * K::warpgroups);
    static constexpr u32 BARRIERS = SharedLayout<K>::END, TENSOR_ADDRESS = BARRIERS + K::warpgroups * Ring<SLOTS>::BYTES;
    static_assert(K::stage_keys == TENSOR_LANES && COLS <= SLOT_COLUMNS && TENSOR_ADDRESS + 8 == K::shared_bytes);
    // A warp has 32 keys of each stage, and takes them as two slabs.
    static constexpr u32 SLAB_KEYS = 16;

    Accumulators<SLOTS, SLOT_COLUMNS> products;

    DEVICE TensorScores(u32 shared, u32 first_column, u32 warpgroup)
        : products(shared + BARRIERS + warpgroup * Ring<SLOTS>::BYTES, first_column + warpgroup * SLOTS * SLOT_COLUMNS) {}

    // Called by all threads, in place of the barrier that ends a block's set-up. Returns the first column.
    static DEVICE u32 set_up(u32 shared, bool is_issuer) {
        if (is_issuer && elect_one()) {
            UNROLL for (u32 warpgroup = 0; warpgroup < K::warpgroups; ++warpgroup) TensorScores(shared, 0, warpgroup).products.init(WARPGROUP_WARPS);
            publish_barriers();
        }
        __syncwarp();
        return share_tensor_memory<1>(is_issuer, shared + TENSOR_ADDRESS, K::tensor_columns);
    }

    DEVICE void multiply(u32 keys, u32 queries) {
        products.wait_until_free();
        tensor_fence_after_sync();
        if (elect_one()) {
            UNROLL for (u32 step = 0; step < K::head_size / MMA_K_BYTES; ++step)
                tensor_mma<1, e4m3>(products.address(), operand_descriptor<e4m3, true>(keys, step),
                                    operand_descriptor<e4m3, true>(queries, step), shape_with_cols(K::mma_shape, COLS), step > 0);
            arrive_after_products<1>(products.filled());
        }
        __syncwarp();
        products.advance();
    }

    DEVICE void score_stage(const Parameters& parameters, Scorer<K>& scorer, const KeyStages<K>& stages, u32 to_next_stage) {
        u32 first_lane = uniform(threadIdx.x % TENSOR_LANES);
        products.wait_until_filled();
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

// This warp frees no slot or stage: none is freed before a product from it has been read.
template <class K> DEVICE void issue_products(QuerySlots<K> slots, KeyStages<K> stages, u32 first_column) {
    static_assert(K::warpgroups == 2);
    TensorScores<K> rings[] = {{stages.shared(), first_column, 0}, {stages.shared(), first_column, 1}};
    NO_UNROLL for (;; slots.advance()) {
        slots.wait_until_filled();
        Tile tile = slots.read();
        if (tile.rows == 0) break;
        NO_UNROLL for (i32 key = tile.first_key; key < tile.end_key; key += K::stage_keys, stages.advance()) {
            stages.wait_until_filled();
            if constexpr (K::box_keys == 0) publish_shared_writes();
            UNROLL for (u32 warpgroup = 0; warpgroup < K::warpgroups; ++warpgroup) {
                u32 first_row = K::splits_keys ? 0 : warpgroup * K::mma_rows;
                if (K::splits_keys ? stages.slot % K::warpgroups == warpgroup : first_row < tile.rows)
                    rings[warpgroup].multiply(stages.keys(), slots.queries(first_row));
            }
        }
    }
    UNROLL for (auto& ring : rings) ring.products.wait_until_all_are_free();
    free_tensor_memory<1>(first_column, K::tensor_columns);
}
