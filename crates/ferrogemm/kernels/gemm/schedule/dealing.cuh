// Puts the tiles of 32 segments, one in each lane, in order. If it `MIXES`, the tiles of heavy segments are
// spread evenly among the others, so that memory and the tensor cores are busy at the same time.
#pragma once
#include "common/warp_scan.cuh"

template <bool MIXES> struct Dealing {
    // Tiles stay together in runs this long, since neighbours share their operands in L2.
    static constexpr u32 RUN = 32;
    // Keeps the product of two numbers of runs within 32 bits.
    static constexpr u32 MOST_MIXED = 1 << 20;
    // Of this lane's segment and those before it, with all light tiles counted ahead of the heavy ones.
    u32 own, through, light, heavy = 0;

    DEVICE Dealing(u32 tiles, bool is_heavy) : own(tiles) {
        is_heavy &= MIXES;
        through = running_sum(is_heavy ? 0 : tiles);
        light = from_last_lane(through);
        if (MIXES && __any_sync(ALL_LANES, is_heavy)) {
            const u32 through_heavy = running_sum(is_heavy ? tiles : 0);
            heavy = from_last_lane(through_heavy);
            if (is_heavy) through = light + through_heavy;
        }
    }

    DEVICE u32 total() const { return light + heavy; }

    // Returns the lane whose segment has this tile, and makes `index` count from that segment's first.
    DEVICE u32 find(u32& index) const {
        if (MIXES && heavy >= RUN && total() < MOST_MIXED) {
            const u32 heavy_runs = heavy / RUN, runs = heavy_runs + (light / RUN), run = index / RUN;
            if (run < runs) {
                const u32 heavy_before = ceil_div(run * heavy_runs, runs);
                const bool is_heavy = heavy_before * runs < (run + 1) * heavy_runs;
                index = index % RUN + (is_heavy ? light + heavy_before * RUN : (run - heavy_before) * RUN);
            } else if (index - heavy_runs * RUN < light) {
                index -= heavy_runs * RUN;
            }
        }
        const u32 owner = __ffs(__ballot_sync(ALL_LANES, through - 1 - index < own)) - 1;
        index -= from_lane(through - own, owner);
        return owner;
    }
};
