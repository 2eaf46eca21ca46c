// The producer warp, which fills both rings. There is one way to fetch keys for each way that they can lie.
#pragma once
#include "indexer/stages.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"
#include "common/boxes.cuh"

// One matrix of keys. `cp.async` fetches the scales, since it takes any stride.
template <class Config> struct MatrixLoader {
    static constexpr u32 ARRIVALS = 1 + WARP_SIZE;

    DEVICE MatrixLoader(const Parameters&, const Tile&) {}

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<Config>& stages) {
        if (elect_one()) {
            stages.full_barrier().arrive_expecting(SharedLayout<Config>::KEY_BYTES);
            tma_load(stages.keys(), &parameters.key_map, {0, first, 0}, stages.full_barrier(), l2_policy(false));
        }
        load_scales(parameters, tile, first, stages);
    }

    static DEVICE void load_scales(const Parameters& parameters, const Tile& tile, i32 first,
                                   const KeyStages<Config>& stages) {
        UNROLL for (u32 part = 0; part < Config::stage_keys; part += WARP_SIZE) {
            i32 index = part + lane_index();
            if (first + index < tile.end_key)
                copy_word_async(stages.scales() + index * 4, byte_address(parameters.scales, 0, 0, first + index));
        }
        stages.full_barrier().arrive_after_copies();
    }
};

DEVICE u64 page_address(const Pages& pages, Place place) { return pages.address + place.page * pages.step_bytes; }

template <class Config> DEVICE u64 scale_address(const Pages& pages, Place place) {
    return page_address(pages, place) + u64(pages.list.size.value) * Config::head_size + place.offset * 4;
}

// Pages that TMA can address. Each lane looks up one of the next 32 boxes.
template <class Config> struct PageLoader {
    static constexpr u32 ARRIVALS = 1;
    Place ahead;
    u32 used;

    DEVICE PageLoader(const Parameters& parameters, const Tile& tile) { look_up(parameters, tile, tile.first_key); }

    // Boxes past the end repeat the last one, so that no dead entry of the table is read.
    DEVICE void look_up(const Parameters& parameters, const Tile& tile, u32 first) {
        u32 last_box = u32(tile.end_key - 1) / Config::box_keys * Config::box_keys;
        ahead =
            listed_place(parameters.pages, tile.sequence, smaller(first + lane_index() * Config::box_keys, last_box));
        used = 0;
    }

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<Config>& stages) {
        // TMA must not overtake the consumers' reads of the scales that were here.
        fence_async_proxy();
        if (used == WARP_SIZE) look_up(parameters, tile, first);
        UNROLL for (u32 key = 0; key < Config::stage_keys; key += Config::box_keys, ++used) {
            Place place = clamped(parameters.pages, {from_lane(ahead.page, used), from_lane(ahead.offset, used)});
            if (elect_one()) {
                u64 policy = l2_policy(parameters.keys_are_read_once);
                if (key == 0)
                    stages.full_barrier().arrive_expecting(
                        SharedLayout<Config>::KEY_BYTES + SharedLayout<Config>::SCALE_BYTES);
                tma_load(stages.keys() + key * LINE_BYTES, &parameters.key_map, {0, i32(place.offset), i32(place.page)},
                         stages.full_barrier(), policy);
                tma_load_bytes(stages.scales() + key * 4, scale_address<Config>(parameters.pages, place),
                               Config::box_keys * 4, stages.full_barrier(), policy);
            }
        }
    }
};

// Any other pages, a word at a time.
template <class Config> struct WordLoader {
    static constexpr u32 ARRIVALS = WARP_SIZE;

    DEVICE WordLoader(const Parameters&, const Tile&) {}

    DEVICE void load(const Parameters& parameters, const Tile& tile, i32 first, const KeyStages<Config>& stages) {
        NO_UNROLL for (u32 part = 0; part < Config::stage_keys; part += WARP_SIZE) {
            Place place =
                place_of(parameters.pages, tile.sequence, smaller<i32>(first + part + lane_index(), tile.end_key - 1));
            copy_word_async(stages.scales() + (part + lane_index()) * 4,
                            scale_address<Config>(parameters.pages, place));
            u64 values = page_address(parameters.pages, place) + u64(place.offset) * Config::head_size;
            NO_UNROLL for (u32 key = 0; key < WARP_SIZE; ++key) {
                u32 byte = lane_index() * 4;
                u64 source = from_lane(values, key) + byte;
                if (byte < Config::head_size)
                    copy_word_async(stages.keys() + swizzled<LINE_BYTES>((part + key) * LINE_BYTES + byte), source);
            }
        }
        stages.full_barrier().arrive_after_copies();
    }
};

template <class Config>
DEVICE void load_queries(const Parameters& parameters, const Tile& tile, QuerySlots<Config>& slots) {
    u32 first_row = tile.sequence * parameters.ranges.steps + tile.step;
    slots.wait_until_empty();
    if constexpr (Config::is_portable) {
        if (elect_one()) {
            slots.write(tile);
            slots.full_barrier().arrive();
        }
        NO_UNROLL for (u32 row = 0; row < tile.rows; ++row)
            copy_box<e4m3, Config::heads>(slots.queries(row), parameters.query_map, {0, 0, i32(first_row + row)});
    } else if (elect_one()) {
        slots.write(tile);
        slots.full_barrier().arrive_expecting(tile.rows * SharedLayout<Config>::ROW_BYTES);
        NO_UNROLL for (u32 row = 0; row < tile.rows; ++row)
            tma_load(slots.queries(row), &parameters.query_map, {0, 0, i32((first_row + row) * parameters.query_step)},
                     slots.full_barrier(), l2_policy(false));
    }
    NO_UNROLL for (u32 row = 0; row < tile.rows; ++row) {
        UNROLL for (u32 part = 0; part < Config::heads; part += WARP_SIZE) {
            u32 head = part + lane_index();
            if (head < parameters.heads)
                copy_word_async(slots.weight(row, head), byte_address(parameters.weights, 0, first_row + row, head));
        }
    }
    slots.full_barrier().arrive_after_copies();
    slots.advance();
}

template <class Config>
DEVICE void load_tiles(const Parameters& parameters, const u64* costs, QuerySlots<Config> slots,
                       KeyStages<Config> stages) {
    Schedule<Config>(parameters, costs).for_each_tile(parameters, [&](const Tile& tile) {
        // Made first, so that the queries are asked for while its look-up is under way.
        typename Config::template Loader<Config> loader(parameters, tile);
        load_queries(parameters, tile, slots);
        NO_UNROLL for (i32 key = tile.first_key; key < tile.end_key; key += Config::stage_keys, stages.advance()) {
            stages.wait_until_empty();
            loader.load(parameters, tile, key, stages);
            __syncwarp();
        }
    });
    allow_next_kernel();
    load_queries(parameters, Tile{}, slots);
    wait_for_own_copies();
}
