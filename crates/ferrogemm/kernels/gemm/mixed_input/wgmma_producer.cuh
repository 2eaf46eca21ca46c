// A producer warp of the wgmma kernel. It loads its quarter of each stage, and dequantizes its quarter of the tokens.
#pragma once
#include "gemm/mixed_input/loader.cuh"
#include "gemm/mixed_input/wgmma_stages.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"

// Each lane's four pairs go to the places along K that its weights have.
template <class Config>
DEVICE void dequantize_tokens(const Dequantizer<Config, typename Config::Tokens>& tokens, u32 lines, u32 first_token) {
    constexpr u32 BLOCKS_PER_LINE = STAGE_BLOCKS / 2;
    UNROLL for (u32 octet = 0; octet < Config::Tokens::rows / OCTET; ++octet) {
        u32 pairs[STAGE_BLOCKS][4];
        UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block)
            tokens.read(pairs[block], octet, block);
        UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
            const u32 first_line = block / BLOCKS_PER_LINE * Config::tile_cols + first_token + octet * OCTET;
            const u32 byte =
                block % BLOCKS_PER_LINE * (LINE_BYTES / BLOCKS_PER_LINE) + lane_index() / OCTET * VECTOR_BYTES;
            store_matrices(
                lines + first_line * LINE_BYTES + swizzled<LINE_BYTES>(lane_index() % OCTET * LINE_BYTES + byte),
                pairs[block]);
        }
    }
    fence_async_proxy();
}

template <class Config>
DEVICE void produce_tile(const Parameters& parameters, const Tile& tile, WgmmaStages<Config>& landing, u32 producer) {
    const i32 first = tile.k_first, end = first + tile.k_count, row = producer * Config::Weights::rows,
              col = producer * Config::Tokens::rows;
    SideLoader<typename Config::Weights, 1> weights(
        parameters.weights, tile.row + row, tile.rows - row, tile.a_batch, first);
    SideLoader<typename Config::Tokens, 1> tokens(
        parameters.tokens, tile.col + col, tile.cols - col, tile.b_batch, first);
    const typename Dequantizer<Config, typename Config::Tokens>::Lane in_tokens;
    if (!Config::template Schedule<Config>::HAS_RAGGED_ROWS && first < end) weights.prefetch();
    wait_for_previous_kernel();

    // At this distance behind the loads, one wait frees both a stage and a slot of dequantized tokens.
    constexpr i32 LAG = Config::stages - DEQUANTIZED_SLOTS;
    WgmmaStages<Config> loading = landing;
    NO_UNROLL for (i32 stage = first; stage < end + LAG; ++stage, loading.advance()) {
        if (stage < end) weights.read_unaligned_scales(), tokens.read_unaligned_scales();
        else allow_next_kernel();
        loading.wait_until_empty();
        if (stage < end) weights.load(loading.weights(producer)), tokens.load(loading.tokens(producer));
        commit_copies();
        if (stage - LAG < first) continue;
        wait_for_copies<LAG>();
        __syncwarp();
        dequantize_tokens<Config>({in_tokens, landing.tokens(producer), u32(stage - LAG)}, landing.dequantized(), col);
        __syncwarp();
        if (lane_index() == 0) landing.full_barrier().arrive();
        __syncwarp();
        landing.advance();
    }
}
