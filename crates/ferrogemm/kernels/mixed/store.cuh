// Adds up the sums of the warps, and then of the blocks, that each took a share of a tile's K, and
// stores them. The order is fixed, so results repeat.
#pragma once
#include "epilogue/terms.cuh"
#include "mixed/mainloop.cuh"

// Warps own the pieces in turn, and so do the blocks of a cluster. The inbox serves a single tile.
template <class K> struct MixedStore {
    using Layout = MixedLayout<K>;
    using Sums = WarpSums<K>;
    static constexpr u32 PIECES = Sums::SLABS * Sums::COL_OCTETS;
    static_assert(PIECES * PIECE_BYTES <= Layout::RING_BYTES);
    static_assert(K::k_splits == 1 || K::inbox_bytes == round_up(PIECES, K::k_splits) * PIECE_BYTES);

    u32 shared;

    // The whole cluster calls this.
    DEVICE explicit MixedStore(u32 shared) : shared(shared) {
        if constexpr (K::k_splits > 1) {
            if (threadIdx.x == 0) {
                delivered().init(1);
                delivered().arrive_expecting(ceil_div(PIECES - cluster_rank(), K::k_splits) * K::k_splits * PIECE_BYTES);
                publish_barriers();
            }
            __syncthreads();
            cluster_sync();
        }
    }

    // The whole block calls this. `finish` turns a sum into the product that it stands for.
    DEVICE void store(const Parameters& parameters, const Tile& tile, const Sums& sums, u32 warp, auto finish) const {
        const auto store_piece = [&](u32 piece, float4 sum) {
            store_group<K>(parameters, tile, piece / Sums::COL_OCTETS * WARP_ROWS, piece % Sums::COL_OCTETS * OCTET,
                           {finish(sum.x), finish(sum.y), finish(sum.z), finish(sum.w)});
        };
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
            const f32* sum = sums.values[piece % Sums::COL_OCTETS][piece / Sums::COL_OCTETS];
            store_shared(place(warp * Layout::RING_BYTES, piece), float4{sum[0], sum[1], sum[2], sum[3]});
        }
        __syncthreads();
        NO_UNROLL for (u32 piece = warp; piece < PIECES; piece += Layout::WARPS) {
            const float4 sum = add_up<Layout::WARPS>(place(0, piece), Layout::RING_BYTES);
            if constexpr (K::k_splits == 1) store_piece(piece, sum);
            else send_to_block(piece % K::k_splits, in_inbox(piece, cluster_rank()), delivered(), sum.x, sum.y, sum.z, sum.w);
        }
        if constexpr (K::k_splits == 1) {
            // The next tile's stages take the place of the sums.
            __syncthreads();
        } else {
            delivered().wait_for_cluster(0);
            NO_UNROLL for (u32 piece = warp * K::k_splits + cluster_rank(); piece < PIECES; piece += Layout::WARPS * K::k_splits)
                store_piece(piece, add_up<K::k_splits>(in_inbox(piece, 0), PIECE_BYTES));
        }
    }

private:
    DEVICE Barrier delivered() const { return {shared + Layout::BARRIER}; }

    // This lane's part of one of the pieces that start at `offset`.
    DEVICE u32 place(u32 offset, u32 piece) const { return shared + offset + piece * PIECE_BYTES + lane_index() * sizeof(float4); }

    DEVICE u32 in_inbox(u32 piece, u32 sender) const { return place(Layout::INBOX, piece / K::k_splits * K::k_splits + sender); }

    template <u32 COUNT> static DEVICE float4 add_up(u32 address, u32 step) {
        float4 sum = load_shared_f32x4(address);
        UNROLL for (u32 term = 1; term < COUNT; ++term) {
            const float4 part = load_shared_f32x4(address + term * step);
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        return sum;
    }
};
