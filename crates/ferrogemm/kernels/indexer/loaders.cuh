// The warp that fills both rings. There is one way to fetch keys for each way that they can lie.
#pragma once
#include "indexer/stages.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"
#include "common/boxes.cuh"

// One matrix of keys. Plain asynchronous copies fetch the scales, since they take any stride.
template <class K> struct MatrixLoader {
    static constexpr u32 ARRIVALS = 1 + WARP_SIZE;

    DEVICE MatrixLoader(const Parameters&, const Tile&) {}

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<K>& stages) {
        if (elect_one()) {
            stages.filled().arrive_expecting(SharedLayout<K>::KEY_BYTES);
            load_box(stages.keys(), &parameters.key_map, {0, first, 0}, stages.filled(), l2_policy(false));
        }
        load_scales(parameters, tile, first, stages);
    }

    static DEVICE void load_scales(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<K>& stages) {
        UNROLL for (u32 part = 0; part < K::stage_keys; part += WARP_SIZE) {
            i32 index = part + lane_index();
            if (first + index < tile.end_key)
                copy_word_async(stages.scales() + index * 4, byte_address(parameters.scales, 0, 0, first + index));
        }
        stages.filled().arrive_after_copies();
    }
};

DEVICE u64 page_address(const Pages& pages, Place place) { return pages.address + place.page * pages.step_bytes; }

template <class K> DEVICE u64 scale_address(const Pages& pages, Place place) {
    return page_address(pages, place) + u64(pages.size) * K::head_size + place.offset * 4;
}

// Pages that the copy engine can address. Each lane looks up one of the next 32 boxes.
template <class K> struct PageLoader {
    static constexpr u32 ARRIVALS = 1;
    Place ahead;
    u32 used;

    DEVICE PageLoader(const Parameters& parameters, const Tile& tile) { look_up(parameters, tile, tile.first_key); }

    // Boxes past the end repeat the last one, so that no dead entry of the table is read.
    DEVICE void look_up(const Parameters& parameters, const Tile& tile, u32 first) {
        u32 last_box = u32(tile.end_key - 1) / K::box_keys * K::box_keys;
        ahead = listed_place(parameters.pages, tile.sequence, smaller(first + lane_index() * K::box_keys, last_box));
        used = 0;
    }

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<K>& stages) {
        if (used == WARP_SIZE) look_up(parameters, tile, first);
        UNROLL for (u32 key = 0; key < K::stage_keys; key += K::box_keys, ++used) {
            Place place = clamped(parameters.pages, {from_lane(ahead.page, used), from_lane(ahead.offset, used)});
            if (elect_one()) {
                u64 policy = l2_policy(parameters.keys_are_read_once);
                if (key == 0) stages.filled().arrive_expecting(SharedLayout<K>::KEY_BYTES + SharedLayout<K>::SCALE_BYTES);
                load_box(stages.keys() + key * LINE_BYTES, &parameters.key_map, {0, i32(place.offset), i32(place.page)}, stages.filled(), policy);
                load_bytes(stages.scales() + key * 4, scale_address<K>(parameters.pages, place), K::box_keys * 4, stages.filled(), policy);
            }
        }
    }
};

// Any other pages, a word at a time.
template <class K> struct WordLoader {
    static constexpr u32 ARRIVALS = WARP_SIZE;

    DEVICE WordLoader(const Parameters&, const Tile&) {}

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<K>& stages) {
        NO_UNROLL for (u32 part = 0; part < K::stage_keys; part += WARP_SIZE) {
            Place place = place_of(parameters.pages, tile.sequence, smaller<i32>(first + part + lane_index(), tile.end_key - 1));
            copy_word_async(stages.scales() + (part + lane_index()) * 4, scale_address<K>(parameters.pages, place));
            u64 values = page_address(parameters.pages, place) + u64(place.offset) * K::head_size;
            NO_UNROLL for (u32 key = 0; key < WARP_SIZE; ++key) {
                u32 byte = lane_index() * 4;
                u64 source = from_lane(values, key) + byte;
                if (byte < K::head_size) copy_word_async(stages.keys() + swizzled<LINE_BYTES>((part + key) * LINE_BYTES + byte), source);
            }
        }
        stages.filled().arrive_after_copies();
    }
};

template <class K> DEVICE void load_queries(const Parameters& parameters, const Tile& tile, QuerySlots<K>& slots) {
    u32 first_row = tile.sequence * parameters.ranges.steps + tile.step;
    slots.wait_until_free();
    if constexpr (K::is_portable) {
        if (elect_one()) {
            slots.write(tile);
            slots.filled().arrive();
        }
        NO_UNROLL for (u32 row = 0; row < tile.rows; ++row)
            copy_box<e4m3, K::heads>(slots.queries(row), parameters.query_map, {0, 0, i32(first_row + row)});
    } else if (elect_one()) {
        slots.write(tile);
        slots.filled().arrive_expecting(tile.rows * SharedLayout<K>::ROW_BYTES);
        NO_UNROLL for (u32 row = 0; row < tile.rows; ++row)
            load_box(slots.queries(row), &parameters.query_map, {0, 0, i32((first_row + row) * parameters.query_step)}, slots.filled(), l2_policy(false));
    }
    NO_UNROLL for (u32 row = 0; row < tile.rows; ++row)
        UNROLL for (u32 part = 0; part < K::heads; part += WARP_SIZE) {
            u32 head = part + lane_index();
            if (head < parameters.heads) copy_word_async(slots.weight(row, head), byte_address(parameters.weights, 0, first_row + row, head));
        }
    slots.filled().arrive_after_copies();
    slots.advance();
}

template <class K> DEVICE void load_tiles(const Parameters& parameters, const u64* costs, QuerySlots<K> slots, KeyStages<K> stages) {
    Schedule<K>(parameters, costs).for_each_tile(parameters, [&](const Tile& tile) {
        // Made first, so that the queries are asked for while its look-up is under way.
        typename K::template Loader<K> loader(parameters, tile);
        load_queries(parameters, tile, slots);
        NO_UNROLL for (i32 key = tile.first_key; key < tile.end_key; key += K::stage_keys, stages.advance()) {
            stages.wait_until_free();
            loader.load(parameters, tile, key, stages);
            __syncwarp();
        }
    });
    allow_next_kernel();
    load_queries(parameters, Tile{}, slots);
    wait_for_own_copies();
}
