// The epilogue of the mixed-input GEMMs. Under split-K it first adds up the sums of a cluster's blocks, in a
// fixed order, so results repeat.
#pragma once
#include "gemm/epilogue/terms.cuh"
#include "gemm/mixed_input/dequantizer.cuh"

// A piece is the sums of 16 rows by 8 columns.
constexpr u32 PIECE_BYTES = WARP_SIZE * sizeof(float4);

// This lane's part of one of the pieces that start at `address`.
DEVICE u32 in_piece(u32 address, u32 piece) { return address + piece * PIECE_BYTES + lane_index() * sizeof(float4); }

template <u32 COUNT> DEVICE float4 add_up(u32 address, u32 step) {
    float4 sum = load_shared_f32x4(address);
    UNROLL for (u32 term = 1; term < COUNT; ++term) {
        const float4 part = load_shared_f32x4(address + term * step);
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
}

// The blocks of a cluster own the pieces in turn, and get them in an inbox that serves a single tile.
template <class Config> struct MixedInputStore {
    static constexpr u32 COL_OCTETS = Config::tile_cols / OCTET, PIECES = Config::tile_rows / WARP_ROWS * COL_OCTETS;
    static constexpr u32 INBOX_BYTES = Config::k_splits == 1 ? 0 : round_up(PIECES, Config::k_splits) * PIECE_BYTES;

    const Parameters& parameters;
    const Tile& tile;
    u32 inbox;
    Barrier delivered;
    f32 weights_scale =
        read_tensor_scale<typename Config::Weights::Scale>(parameters.weights.scales.of_tensor, tile.a_batch);
    f32 tokens_scale =
        read_tensor_scale<typename Config::Tokens::Scale>(parameters.tokens.scales.of_tensor, tile.b_batch);

    // One thread calls this, and the cluster synchronises before any block hands in a piece.
    static DEVICE void init(Barrier delivered) {
        if constexpr (Config::k_splits > 1) {
            delivered.init(1);
            delivered.arrive_expecting(
                ceil_div(PIECES - cluster_rank(), Config::k_splits) * Config::k_splits * PIECE_BYTES);
            publish_barriers();
        }
    }

    // Takes this block's sums of one piece.
    DEVICE void hand_in(u32 piece, float4 sum) const {
        if constexpr (Config::k_splits == 1) store(piece, sum);
        else
            send_to_block(piece % Config::k_splits, in_inbox(piece, cluster_rank()), delivered, sum.x, sum.y, sum.z,
                          sum.w);
    }

    // Each warp calls this after its last piece.
    DEVICE void finish(u32 warp) const {
        if constexpr (Config::k_splits > 1) {
            delivered.wait_for_cluster(0);
            NO_UNROLL for (u32 piece = warp * Config::k_splits + cluster_rank(); piece < PIECES;
                           piece += Config::warps * Config::k_splits)
                store(piece, add_up<Config::k_splits>(in_inbox(piece, 0), PIECE_BYTES));
        }
    }

private:
    DEVICE u32 in_inbox(u32 piece, u32 sender) const {
        return in_piece(inbox, piece / Config::k_splits * Config::k_splits + sender);
    }

    DEVICE void store(u32 piece, float4 sum) const {
        constexpr f32 DIVISOR = DEQUANTIZING_DIVISOR<typename Config::Weights, typename Config::Compute>
                                * DEQUANTIZING_DIVISOR<typename Config::Tokens, typename Config::Compute>;
        const auto product = [&](f32 value) { return value * DIVISOR * weights_scale * tokens_scale; };
        store_group<Config>(parameters, tile, piece / COL_OCTETS * WARP_ROWS, piece % COL_OCTETS * OCTET,
                            {product(sum.x), product(sum.y), product(sum.z), product(sum.w)});
    }
};
