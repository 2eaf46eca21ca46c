// The portable path's `cp.async` stand-ins for the TMA loaders of `indexer/loaders.cuh`.
#pragma once
#include "indexer/loaders.cuh"

template <class Config> struct PlainMatrixLoader {
    static constexpr u32 ARRIVALS = WARP_SIZE;

    DEVICE PlainMatrixLoader(const Parameters&, const Tile&) {}

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<Config>& stages) {
        copy_box<e4m3, Config::stage_keys>(stages.keys(), parameters.key_map, {0, first, 0});
        MatrixLoader<Config>::load_scales(parameters, tile, first, stages);
    }
};

template <class Config> struct PlainPageLoader : PageLoader<Config> {
    static constexpr u32 ARRIVALS = WARP_SIZE;
    using PageLoader<Config>::PageLoader, PageLoader<Config>::ahead, PageLoader<Config>::used;

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<Config>& stages) {
        if (used == WARP_SIZE) this->look_up(parameters, tile, first);
        UNROLL for (u32 key = 0; key < Config::stage_keys; key += Config::box_keys, ++used) {
            Place place = clamped(parameters.pages, {from_lane(ahead.page, used), from_lane(ahead.offset, used)});
            copy_box<e4m3, Config::box_keys>(
                stages.keys() + key * LINE_BYTES, parameters.key_map, {0, i32(place.offset), i32(place.page)});
            u32 byte = lane_index() * 16;
            if (byte < Config::box_keys * 4)
                copy_vector_async(stages.scales() + key * 4 + byte,
                                  scale_address<Config>(parameters.pages, place) + byte);
        }
        stages.full_barrier().arrive_after_copies();
    }
};
