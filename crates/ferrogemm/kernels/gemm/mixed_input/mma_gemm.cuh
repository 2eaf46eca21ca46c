// The mixed-input GEMM (W4A16, W8A16 and the like) for few tokens, with `mma.sync`. Codes stay in low
// precision up to the registers, so it takes little longer than memory needs for the weights. A block's warps
// take the stages of its tile in turn (sliced-K), and none waits for another until the tile ends.
#pragma once
#include "gemm/mixed_input/loader.cuh"
#include "gemm/mixed_input/mma_mainloop.cuh"
#include "gemm/mixed_input/store.cuh"
#include "ptx/dependent_launch.cuh"

template <class Config> struct MmaGemm {
    using Schedule = typename Config::template Schedule<Config>;
    using Sums = MmaSums<Config>;
    using Store = MixedInputStore<Config>;
    // Each warp has a ring of slots to itself.
    static constexpr u32 RING_BYTES = Config::stages * SLOT_BYTES<Config>, INBOX = Config::warps * RING_BYTES,
                         BARRIER = INBOX + Store::INBOX_BYTES;
    static_assert(BARRIER + Barrier::BYTES == Config::used_bytes && Store::PIECES * PIECE_BYTES <= RING_BYTES);

    u32 shared = dynamic_shared_base(), warp = warp_index(), ring = shared + warp * RING_BYTES;

    DEVICE void run(const Parameters& parameters) const {
        if constexpr (Config::k_splits > 1) {
            if (threadIdx.x == 0) Store::init({shared + BARRIER});
            __syncthreads();
            cluster_sync();
        }
        Schedule::for_each_tile(parameters, [&](const Tile& tile) { multiply(parameters, tile); });
        if (warp == 0) Schedule::fill_padding(parameters);
    }

private:
    DEVICE void multiply(const Parameters& parameters, const Tile& tile) const {
        const i32 first = tile.k_first + warp, end = tile.k_first + tile.k_count;
        SideLoader<typename Config::Weights, Config::warps> weights(
            parameters.weights, tile.row, tile.rows, tile.a_batch, first);
        SideLoader<typename Config::Tokens, Config::warps> tokens(
            parameters.tokens, tile.col, tile.cols, tile.b_batch, first);
        const typename Sums::Weights::Lane in_weights;
        const typename Sums::Tokens::Lane in_tokens;
        if (!Schedule::HAS_RAGGED_ROWS && first < end) weights.prefetch();
        wait_for_previous_kernel();
        const Store store{parameters, tile, shared + INBOX, {shared + BARRIER}};

        // A slot is filled again as soon as it has been multiplied. The first lap only fills.
        constexpr i32 LAP = Config::stages * Config::warps;
        u32 slot = ring;
        Sums sums;
        NO_UNROLL for (i32 stage = first - LAP; stage < end; stage += Config::warps) {
            const bool refills = stage + LAP < end;
            if (refills) weights.read_unaligned_scales(), tokens.read_unaligned_scales();
            // Any earlier, and the next kernel's prefetches would compete with this one's loads.
            else allow_next_kernel();
            if (stage >= first) {
                wait_for_copies<Config::stages - 1>();
                __syncwarp();
                sums.add_stage({in_weights, slot, u32(stage)}, {in_tokens, slot + TOKENS_IN_SLOT<Config>, u32(stage)});
                __syncwarp();
            }
            if (refills) weights.load(slot), tokens.load(slot + TOKENS_IN_SLOT<Config>);
            commit_copies();
            slot = slot == ring + RING_BYTES - SLOT_BYTES<Config> ? ring : slot + SLOT_BYTES<Config>;
        }
        add_up_warps(sums, store);
    }

    // Each warp leaves its sums in its ring, and then they own the pieces in turn.
    DEVICE void add_up_warps(const Sums& sums, const Store& store) const {
        UNROLL for (u32 piece = 0; piece < Store::PIECES; ++piece) {
            const f32* sum = sums.values[piece % Sums::COL_OCTETS][piece / Sums::COL_OCTETS];
            store_shared(in_piece(ring, piece), float4{sum[0], sum[1], sum[2], sum[3]});
        }
        __syncthreads();
        NO_UNROLL for (u32 piece = warp; piece < Store::PIECES; piece += Config::warps)
            store.hand_in(piece, add_up<Config::warps>(in_piece(shared, piece), RING_BYTES));
        store.finish(warp);
        // The next tile's stages take the place of the sums.
        if constexpr (Config::k_splits == 1) __syncthreads();
    }
};
