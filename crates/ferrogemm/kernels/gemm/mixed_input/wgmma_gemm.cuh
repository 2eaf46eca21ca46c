// The mixed-input GEMM (W4A16, W8A16 and the like) for many tokens, with Hopper's wgmma. It is
// warp-specialised: the producer warpgroup loads, and dequantizes the tokens for all. The consumers
// dequantize their rows of the weights and multiply.
#pragma once
#include "gemm/mixed_input/store.cuh"
#include "gemm/mixed_input/wgmma_producer.cuh"
#include "gemm/mixed_input/wgmma_mainloop.cuh"

template <class Config> struct WgmmaGemm {
    using Schedule = typename Config::template Schedule<Config>;
    using Sums = WgmmaSums<Config>;
    using Store = MixedInputStore<Config>;
    // Once a tile has been multiplied, the inbox takes the place of the stages.
    static constexpr u32 BARRIER = larger(WgmmaStages<Config>::SLOTS_BYTES, Store::INBOX_BYTES),
                         RING_BARRIERS = BARRIER + Barrier::BYTES;
    static_assert(RING_BARRIERS + WgmmaStages<Config>::BYTES == Config::used_bytes);

    u32 shared = dynamic_shared_base(), warp = warp_index();
    WgmmaStages<Config> stages{{shared + RING_BARRIERS}, shared};

    DEVICE void run(const Parameters& parameters) {
        if (threadIdx.x == 0) stages.init(PRODUCER_WARPS, Config::warps), Store::init({shared + BARRIER});
        __syncthreads();
        if (warp >= Config::warps) {
            if constexpr (Config::consumer_registers > 0) lower_register_limit<Config::producer_registers>();
            Schedule::for_each_tile(parameters, [&](const Tile& tile) {
                produce_tile<Config>(parameters, tile, stages, warp - Config::warps);
            });
            if (warp == Config::warps) Schedule::fill_padding(parameters);
            give_stages_to_cluster();
        } else {
            if constexpr (Config::consumer_registers > 0) raise_register_limit<Config::consumer_registers>();
            wait_for_previous_kernel();
            Schedule::for_each_tile(parameters, [&](const Tile& tile) { multiply(parameters, tile); });
        }
    }

private:
    // Other blocks write into the inbox, so every warp's use of the stages must be ordered before that.
    static DEVICE void give_stages_to_cluster() {
        if constexpr (Config::k_splits > 1) {
            release_shared_to_cluster();
            cluster_sync();
        }
    }

    DEVICE void multiply(const Parameters& parameters, const Tile& tile) {
        constexpr u32 CONSUMERS_PER_PRODUCER = Config::warps / PRODUCER_WARPS,
                      PIECES_OF_WARP = Store::PIECES / Config::warps;
        const typename Sums::Weights::Lane in_weights{warp % CONSUMERS_PER_PRODUCER * Sums::ROWS};
        const Store store{parameters, tile, shared, {shared + BARRIER}};
        Sums sums;
        NO_UNROLL for (i32 stage = tile.k_first; stage < tile.k_first + tile.k_count; ++stage, stages.advance()) {
            stages.wait_until_full();
            sums.add_stage({in_weights, stages.weights(warp / CONSUMERS_PER_PRODUCER), u32(stage)}, stages, stage);
            stages.release();
            __syncwarp();
        }

        give_stages_to_cluster();
        UNROLL for (u32 piece = 0; piece < PIECES_OF_WARP; ++piece) {
            const f32* sum = sums.values[piece / Store::COL_OCTETS] + piece % Store::COL_OCTETS * 4;
            store.hand_in(warp * PIECES_OF_WARP + piece, {sum[0], sum[1], sum[2], sum[3]});
        }
        store.finish(warp);
    }
};
