// The split-K epilogue: adds up the partial sums of a cluster whose blocks each took a share of K for one tile.
#pragma once
#include "gemm/epilogue/terms.cuh"
#include "ptx/shared.cuh"

// Each block owns some of the tile's columns. A warp sends its sums to its twin in the owning
// block, which adds them in rank order, so results repeat. The inbox serves a single tile.
template <class Config> struct SplitKStore {
    static constexpr u32 GROUPS = Config::tile_cols / 8, GROUPS_PER_BLOCK = ceil_div(GROUPS, Config::k_splits);
    static constexpr u32 GROUP_BYTES = WARP_SIZE * 16;
    static_assert(Config::row_steps == 1
                  && Config::epilogue_bytes_per_warp >= Config::k_splits * GROUPS_PER_BLOCK * GROUP_BYTES);

    u32 inbox;
    Barrier delivered;

    DEVICE SplitKStore(u32 memory, Barrier barrier) : inbox(memory + lane_index() * 16), delivered(barrier) {}

    DEVICE u32 slot(u32 sender, u32 group) const { return inbox + (sender * GROUPS_PER_BLOCK + group) * GROUP_BYTES; }

    DEVICE void store(const Parameters& parameters, const Tile& tile, Fragment<Config>& total) {
        if (i32(total.warp_row(0)) >= tile.rows) return;
        i32 live_groups = ceil_div(tile.cols, 8), first_owned = cluster_rank() * GROUPS_PER_BLOCK;
        i32 owned = clamp<i32>(live_groups - first_owned, 0, GROUPS_PER_BLOCK);
        if (elect_one()) delivered.arrive_expecting(owned * Config::k_splits * GROUP_BYTES);

        UNROLL for (u32 group = 0; group < GROUPS; ++group) {
            const f32* sums = &total.values[0][group * 4];
            if (i32(group) < live_groups)
                send_to_block(group / GROUPS_PER_BLOCK, slot(cluster_rank(), group % GROUPS_PER_BLOCK), delivered,
                              sums[0], sums[1], sums[2], sums[3]);
        }

        delivered.wait_for_cluster(0);
        _Pragma("unroll 2") for (i32 group = 0; group < owned; ++group) {
            float4 sum = load_shared_f32x4(slot(0, group));
            UNROLL for (u32 sender = 1; sender < Config::k_splits; ++sender) {
                float4 part = load_shared_f32x4(slot(sender, group));
                sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
            }
            store_group<Config>(parameters, tile, total.warp_row(0), (first_owned + group) * 8, sum);
        }
    }

    DEVICE void finish() {}
};
