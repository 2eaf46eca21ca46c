// Stores a tile's sums, after adding up those of a cluster whose blocks each took a share of K.
#pragma once
#include "epilogue/terms.cuh"
#include "mixed/mainloop.cuh"

// A piece is 16 rows by 8 columns. The blocks of a cluster own the pieces in turn, and add what they
// are sent in rank order, so results repeat. The inbox serves a single tile.
template <class K> struct MixedStore {
    using Sums = WarpSums<K>;
    static constexpr u32 WARPS = K::threads / WARP_SIZE, PIECES_OF_WARP = Sums::SLABS * Sums::COL_OCTETS;
    static constexpr u32 PIECES = WARPS * PIECES_OF_WARP, PIECE_BYTES = WARP_SIZE * sizeof(float4);
    static_assert(K::k_splits == 1 || K::inbox_bytes == round_up(PIECES, K::k_splits) * PIECE_BYTES);

    u32 inbox;
    Barrier delivered;

    // The whole cluster calls this.
    DEVICE explicit MixedStore(MixedLayout<K> layout) : inbox(layout.base + layout.INBOX), delivered{layout.base + layout.BARRIER} {
        if constexpr (K::k_splits > 1) {
            if (threadIdx.x == 0) {
                delivered.init(1);
                delivered.arrive_expecting(ceil_div(PIECES - cluster_rank(), K::k_splits) * K::k_splits * PIECE_BYTES);
                publish_barriers();
            }
            __syncthreads();
            cluster_sync();
        }
    }

    // `finish` turns a sum into the product that it stands for.
    DEVICE void store(const Parameters& parameters, const Tile& tile, const Sums& sums, u32 warp, auto finish) const {
        const auto store_piece = [&](u32 slab, u32 octet, float4 sum) {
            store_group<K>(parameters, tile, slab * WARP_ROWS, octet * OCTET, {finish(sum.x), finish(sum.y), finish(sum.z), finish(sum.w)});
        };
        UNROLL for (u32 own = 0; own < PIECES_OF_WARP; ++own) {
            const u32 slab = own / Sums::COL_OCTETS, octet = own % Sums::COL_OCTETS, piece = warp * PIECES_OF_WARP + own;
            const f32* sum = sums.values[octet][slab];
            if constexpr (K::k_splits == 1) store_piece(warp * Sums::SLABS + slab, octet, {sum[0], sum[1], sum[2], sum[3]});
            else send_to_block(piece % K::k_splits, slot(piece, cluster_rank()), delivered, sum[0], sum[1], sum[2], sum[3]);
        }
        if constexpr (K::k_splits > 1) {
            delivered.wait_for_cluster(0);
            NO_UNROLL for (u32 piece = warp * K::k_splits + cluster_rank(); piece < PIECES; piece += WARPS * K::k_splits) {
                float4 sum = load_shared_f32x4(slot(piece, 0));
                UNROLL for (u32 sender = 1; sender < K::k_splits; ++sender) {
                    const float4 part = load_shared_f32x4(slot(piece, sender));
                    sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
                }
                store_piece(piece / Sums::COL_OCTETS, piece % Sums::COL_OCTETS, sum);
            }
        }
    }

private:
    DEVICE u32 slot(u32 piece, u32 sender) const {
        return inbox + (piece / K::k_splits * K::k_splits + sender) * PIECE_BYTES + lane_index() * sizeof(float4);
    }
};
