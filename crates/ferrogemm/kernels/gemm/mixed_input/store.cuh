// Stores a tile's sums, after adding up those of a cluster whose blocks each took a share of K. The
// order is fixed, so results repeat.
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
template <class K> struct MixedStore {
    static constexpr u32 COL_OCTETS = K::tile_cols / OCTET, PIECES = K::tile_rows / WARP_ROWS * COL_OCTETS;
    static constexpr u32 INBOX_BYTES = K::k_splits == 1 ? 0 : round_up(PIECES, K::k_splits) * PIECE_BYTES;

    const Parameters& parameters;
    const Tile& tile;
    u32 inbox;
    Barrier delivered;
    f32 weights_scale = read_tensor_scale<typename K::Weights::Scale>(parameters.weights.scales, tile.a_batch);
    f32 tokens_scale = read_tensor_scale<typename K::Tokens::Scale>(parameters.tokens.scales, tile.b_batch);

    // One thread calls this, and the cluster synchronises before any block hands in a piece.
    static DEVICE void init(Barrier delivered) {
        if constexpr (K::k_splits > 1) {
            delivered.init(1);
            delivered.arrive_expecting(ceil_div(PIECES - cluster_rank(), K::k_splits) * K::k_splits * PIECE_BYTES);
            publish_barriers();
        }
    }

    // Takes this block's sums of one piece.
    DEVICE void hand_in(u32 piece, float4 sum) const {
        if constexpr (K::k_splits == 1) store(piece, sum);
        else send_to_block(piece % K::k_splits, in_inbox(piece, cluster_rank()), delivered, sum.x, sum.y, sum.z, sum.w);
    }

    // Each warp calls this after its last piece.
    DEVICE void finish(u32 warp) const {
        if constexpr (K::k_splits > 1) {
            delivered.wait_for_cluster(0);
            NO_UNROLL for (u32 piece = warp * K::k_splits + cluster_rank(); piece < PIECES; piece += K::warps * K::k_splits)
                store(piece, add_up<K::k_splits>(in_inbox(piece, 0), PIECE_BYTES));
        }
    }

private:
    DEVICE u32 in_inbox(u32 piece, u32 sender) const { return in_piece(inbox, piece / K::k_splits * K::k_splits + sender); }

    DEVICE void store(u32 piece, float4 sum) const {
        constexpr f32 DIVISOR = StageDecoder<K, typename K::Weights>::DIVISOR * StageDecoder<K, typename K::Tokens>::DIVISOR;
        const auto product = [&](f32 value) { return value * DIVISOR * weights_scale * tokens_scale; };
        store_group<K>(parameters, tile, piece / COL_OCTETS * WARP_ROWS, piece % COL_OCTETS * OCTET,
                       {product(sum.x), product(sum.y), product(sum.z), product(sum.w)});
    }
};
