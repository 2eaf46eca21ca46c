// The loaders of `loaders.cuh` that use the copy engine, for the portable path.
#pragma once
#include "indexer/loaders.cuh"

template <class K> struct PlainMatrixLoader {
    static constexpr u32 ARRIVALS = WARP_SIZE;

    DEVICE PlainMatrixLoader(const Parameters&, const Tile&) {}

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<K>& stages) {
        copy_box<e4m3, K::stage_keys>(stages.keys(), parameters.key_map, {0, first, 0});
        MatrixLoader<K>::load_scales(parameters, tile, first, stages);
    }
};

template <class K> struct PlainPageLoader : PageLoader<K> {
    static constexpr u32 ARRIVALS = WARP_SIZE;
    using PageLoader<K>::PageLoader, PageLoader<K>::ahead, PageLoader<K>::used;

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<K>& stages) {
        if (used == WARP_SIZE) this->look_up(parameters, tile, first);
        UNROLL for (u32 key = 0; key < K::stage_keys; key += K::box_keys, ++used) {
            Place place = clamped(parameters.pages, {from_lane(ahead.page, used), from_lane(ahead.offset, used)});
            copy_box<e4m3, K::box_keys>(stages.keys() + key * LINE_BYTES, parameters.key_map, {0, i32(place.offset), i32(place.page)});
            u32 byte = lane_index() * 16;
            if (byte < K::box_keys * 4) copy_vector_async(stages.scales() + key * 4 + byte, scale_address<K>(parameters.pages, place) + byte);
        }
        stages.filled().arrive_after_copies();
    }
};
