// The Hopper GEMM for many tokens in formats that the tensor cores cannot take as they are. One
// warpgroup loads, and decodes the tokens for all. The others decode their rows of the weights and
// multiply.
#pragma once
#include "gemm/mixed_input/store.cuh"
#include "gemm/mixed_input/wgmma_producer.cuh"
#include "gemm/mixed_input/wgmma_mainloop.cuh"

template <class K> struct WgmmaGemm {
    using Schedule = typename K::template Schedule<K>;
    using Sums = WideSums<K>;
    using Store = MixedStore<K>;
    // Once a tile has been multiplied, the inbox takes the place of the stages.
    static constexpr u32 BARRIER = larger(WideStages<K>::SLOTS_BYTES, Store::INBOX_BYTES), RING_BARRIERS = BARRIER + Barrier::BYTES;
    static_assert(RING_BARRIERS + WideStages<K>::BYTES == K::used_bytes);

    u32 shared = dynamic_shared_base(), warp = warp_index();
    WideStages<K> stages{{shared + RING_BARRIERS}, shared};

    DEVICE void run(const Parameters& parameters) {
        if (threadIdx.x == 0) stages.init(FEEDERS, K::warps), Store::init({shared + BARRIER});
        __syncthreads();
        if (warp >= K::warps) {
            if constexpr (K::consumer_registers > 0) lower_register_limit<K::producer_registers>();
            Schedule::for_each_tile(parameters, [&](const Tile& tile) { feed_tile<K>(parameters, tile, stages, warp - K::warps); });
            if (warp == K::warps) Schedule::fill_padding(parameters);
            if constexpr (K::k_splits > 1) cluster_sync();
        } else {
            if constexpr (K::consumer_registers > 0) raise_register_limit<K::consumer_registers>();
            wait_for_previous_kernel();
            Schedule::for_each_tile(parameters, [&](const Tile& tile) { multiply(parameters, tile); });
        }
    }

private:
    DEVICE void multiply(const Parameters& parameters, const Tile& tile) {
        constexpr u32 WARPS_OF_FEEDER = K::warps / FEEDERS, PIECES_OF_WARP = Store::PIECES / K::warps;
        const typename Sums::Weights::Lane in_weights{warp % WARPS_OF_FEEDER * Sums::ROWS};
        const Store store{parameters, tile, shared, {shared + BARRIER}};
        Sums sums;
        NO_UNROLL for (i32 stage = tile.k_first; stage < tile.k_first + tile.k_count; ++stage, stages.advance()) {
            stages.wait_until_filled();
            sums.add_stage({in_weights, stages.weights(warp / WARPS_OF_FEEDER), u32(stage)}, stages, stage);
            stages.release();
            __syncwarp();
        }

        if constexpr (K::k_splits > 1) cluster_sync();
        UNROLL for (u32 piece = 0; piece < PIECES_OF_WARP; ++piece) {
            const f32* sum = sums.values[piece / Store::COL_OCTETS] + piece % Store::COL_OCTETS * 4;
            store.hand_in(warp * PIECES_OF_WARP + piece, {sum[0], sum[1], sum[2], sum[3]});
        }
        store.finish(warp);
    }
};
