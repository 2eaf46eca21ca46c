// Stream-K for the last wave. If its tiles leave half of the clusters idle, each is cut along K among several,
// and the last of them adds up the others' sums in a fixed order. `sm90/turns.rs` lays out the scratch memory.
#pragma once
#include "common/fragment.cuh"
#include "common/strided.cuh"
#include "ptx/global_flag.cuh"

// A cluster waits only for earlier turns, which start before its own however few blocks are resident.
struct TailShare {
    // Counted from the first turn of the last wave.
    u32 turn;
    u32 parts;

    DEVICE i32 packed() const { return turn << 8 | parts; }
    static DEVICE TailShare of(const Tile& tile) { return {u32(tile.tail_share) >> 8, u32(tile.tail_share) & 0xff}; }
};

// Hands a warp's sums on, or adds those of the other parts to them. Returns whether the tile is its to store.
template <class Config> DEVICE bool join_tail(const Parameters& parameters, const Tile& tile, Fragment<Config>& total) {
    constexpr u32 WARPS = Config::warpgroups * 4, VECTORS = Fragment<Config>::VALUES / 4;
    constexpr u32 WARP_BYTES = Config::row_steps * VECTORS * WARP_SIZE * sizeof(float4);
    const auto [turn, parts] = TailShare::of(tile);
    if (parts == 0 || tile.cols == 0 || i32(total.warp_row(0)) >= tile.rows) return true;

    u32 lane = lane_index();
    // Hoisted out of the loop over tiles, the addresses would take registers from the mainloop.
    asm volatile("" : "+r"(lane));
    auto slot = [&](u32 turn) {
        return (turn * Config::cluster_size + blockIdx.x % Config::cluster_size) * WARPS + total.warp;
    };
    auto flag = [&](u32 turn) { return GlobalFlag{parameters.tail.flags + slot(turn) * GlobalFlag::BYTES}; };
    auto for_each_vector = [&](u32 turn, auto visit) {
        float4* sums = global_pointer<float4>(parameters.tail.sums + u64(slot(turn)) * WARP_BYTES) + lane;
        UNROLL for (u32 slab = 0; slab < Config::row_steps; ++slab) {
            if (slab > 0 && i32(total.warp_row(slab)) >= tile.rows) break;
            UNROLL for (u32 i = 0; i < VECTORS; ++i)
                visit(&total.values[slab][4 * i], sums + (slab * VECTORS + i) * WARP_SIZE);
        }
    };

    const u32 others = parts - 1;
    if (turn % parts != others) {
        for_each_vector(turn, [](f32* own, float4* sums) { __stcg(sums, float4{own[0], own[1], own[2], own[3]}); });
        __syncwarp();
        if (lane == 0) flag(turn).raise();
        __syncwarp();
        return false;
    }
    const GlobalFlag own_flag = flag(turn - 1 - smaller(lane, others - 1));
    own_flag.wait();
    if (lane < others) own_flag.lower();
    NO_UNROLL for (u32 other = turn - others; other < turn; ++other) {
        for_each_vector(other, [](f32* own, const float4* sums) {
            const float4 part = __ldcg(sums);
            own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
        });
    }
    return true;
}
