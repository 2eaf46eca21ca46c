// The Hopper GEMM for many tokens in formats that the tensor cores cannot take as they are. Each
// warp has its own rows of the weights, and decodes a share of the tokens for all.
#pragma once
#include "mixed/loader.cuh"
#include "mixed/store.cuh"
#include "mixed/wide_sums.cuh"
#include "ptx/dependent_launch.cuh"

template <class K> struct WideGemm {
    using Schedule = typename K::template Schedule<K>;
    using Stages = WarpRing<K>;
    using Sums = WideSums<K>;
    using Store = MixedStore<K>;
    // Once a tile has been multiplied, the inbox takes the place of the tokens and the rings.
    static constexpr u32 WARPS = Stages::WARPS, RINGS = DecodedTokens<K>::SLOTS_BYTES;
    static constexpr u32 BARRIER = larger(RINGS + WARPS * Stages::BYTES, Store::INBOX_BYTES), RING_BARRIERS = BARRIER + Barrier::BYTES;
    static_assert(RING_BARRIERS + DecodedTokens<K>::BYTES == K::used_bytes);

    u32 shared = dynamic_shared_base(), warp = warp_index();
    DecodedTokens<K> written{{shared + RING_BARRIERS}, shared}, read = written;

    DEVICE void run(const Parameters& parameters) {
        if (threadIdx.x == 0) written.init(WARPS, WARPS), Store::init({shared + BARRIER});
        __syncthreads();
        Schedule::for_each_tile(parameters, [&](const Tile& tile) { multiply(parameters, tile); });
        if (warp == 0) Schedule::fill_padding(parameters);
    }

private:
    DEVICE void multiply(const Parameters& parameters, const Tile& tile) {
        const i32 first = tile.k_first, end = first + tile.k_count, row = warp * K::Weights::rows, col = warp * K::Tokens::rows;
        SideLoader<typename K::Weights, 1> weights(parameters.weights, tile.row + row, tile.rows - row, tile.a_batch, first);
        SideLoader<typename K::Tokens, 1> tokens(parameters.tokens, tile.col + col, tile.cols - col, tile.b_batch, first);
        const typename Sums::Weights::Lane in_weights;
        const typename Sums::Tokens::Lane in_tokens;
        if constexpr (!Schedule::HAS_RAGGED_ROWS) {
            if (first < end) weights.prefetch();
            wait_for_previous_kernel();
        }
        const Store store{parameters, tile, shared, {shared + BARRIER}};

        // A slot holds the weights of one stage and the tokens of the next. The first lap only fills.
        constexpr i32 LAP = K::stages;
        Stages stages{shared + RINGS + warp * Stages::BYTES};
        Sums sums;
        NO_UNROLL for (i32 stage = first - 1 - LAP; stage < end; ++stage, stages.commit_and_advance()) {
            const bool refills_weights = stage + LAP >= first && stage + LAP < end, refills_tokens = stage + LAP + 1 < end;
            if (refills_weights) weights.read_unaligned_scales();
            if (refills_tokens) tokens.read_unaligned_scales();
            else allow_next_kernel();
            stages.wait();
            if (stage + 1 >= first && stage + 1 < end) written.push({in_tokens, stages.tokens(), u32(stage + 1)}, col);
            if (stage >= first) {
                sums.add_stage({in_weights, stages.weights(), u32(stage)}, read);
                read.release();
                read.advance();
            }
            __syncwarp();
            if (refills_weights) weights.load(stages.weights());
            if (refills_tokens) tokens.load(stages.tokens());
        }

        if constexpr (K::k_splits > 1) cluster_sync();
        constexpr u32 PIECES_OF_WARP = Store::PIECES / WARPS;
        UNROLL for (u32 piece = 0; piece < PIECES_OF_WARP; ++piece) {
            const f32* sum = sums.values[piece / Store::COL_OCTETS] + piece % Store::COL_OCTETS * 4;
            store.hand_in(warp * PIECES_OF_WARP + piece, {sum[0], sum[1], sum[2], sum[3]});
        }
        store.finish(warp);
    }
};
