// Starts memory on a block's first pages while the previous kernel ends. That kernel may still be writing the lengths
// or the table, so this is a guess: it only fills L2, and the loader works everything out again.
#pragma once
#include "indexer/loaders.cuh"
#include "ptx/small_copies.cuh"

// Called by one spare warp.
template <class Config> DEVICE void prefetch_first_keys(const Parameters& parameters) {
    // About what a ring holds. With more tiles, one warp's survey would come too late.
    constexpr u32 KEYS = 512, MOST_TILES = 256, BOX_BYTES = Config::box_keys * Config::head_size;
    static_assert(KEYS / Config::box_keys <= WARP_SIZE);
    if (parameters.tiles > MOST_TILES) return;
    const Pages& pages = parameters.pages;
    u32 left = KEYS / Config::box_keys;
    Schedule<Config>(parameters).template for_each_tile<Early>(parameters, [&](const Tile& tile) {
        const u32 boxes = smaller(left, ceil_div<u32>(tile.end_key - tile.first_key, Config::box_keys));
        if (boxes == 0) return;
        left -= boxes;
        const u32 key = tile.first_key + smaller(lane_index(), boxes - 1) * Config::box_keys;
        const Place own = clamped(pages, listed_place<Early>(pages, tile.sequence, key));
        NO_UNROLL for (u32 box = 0; box < boxes; ++box) {
            const Place place{from_lane(own.page, box), from_lane(own.offset, box)};
            UNROLL for (u32 first = 0; first < BOX_BYTES; first += WARP_SIZE * LINE_BYTES) {
                const u32 byte = first + lane_index() * LINE_BYTES;
                if (byte < BOX_BYTES)
                    prefetch_to_l2(page_address(pages, place) + place.offset * Config::head_size + byte);
            }
            const u32 byte = lane_index() * LINE_BYTES / 2;
            if (byte < Config::box_keys * 4) prefetch_to_l2(scale_address<Config>(pages, place) + byte);
            __syncwarp();
        }
    });
}
