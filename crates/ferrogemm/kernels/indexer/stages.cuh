// The shared memory of an indexer block: a ring of keys, and a ring of the tiles' queries.
#pragma once
#include "indexer/schedule.cuh"
#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"
#include "common/ring.cuh"

template <class Config> struct SharedLayout {
    static constexpr u32 CONSUMER_WARPS = Config::warpgroups * WARPGROUP_WARPS;
    static constexpr u32 KEY_BYTES = Config::stage_keys * LINE_BYTES, SCALE_BYTES = Config::stage_keys * 4;
    static constexpr u32 ROW_BYTES = Config::heads * LINE_BYTES, QUERY_BYTES = Config::tile_rows * ROW_BYTES;
    static constexpr u32 TILE_BYTES = 32, DETAIL_BYTES = TILE_BYTES + Config::tile_rows * Config::heads * 4;

    // Swizzled areas come first, since they need 1 KiB alignment.
    static constexpr u32 QUERIES = Config::stages * KEY_BYTES;
    static constexpr u32 SCALES = QUERIES + Config::query_slots * QUERY_BYTES;
    static constexpr u32 DETAILS = SCALES + Config::stages * SCALE_BYTES;
    static constexpr u32 COSTS = DETAILS + Config::query_slots * DETAIL_BYTES;
    static constexpr u32 KEY_BARRIERS = COSTS + Schedule<Config>::WARPS * sizeof(u64);
    static constexpr u32 QUERY_BARRIERS = KEY_BARRIERS + Ring<Config::stages>::BYTES;
    // Blackwell adds the barriers of its accumulators.
    static constexpr u32 END = QUERY_BARRIERS + Ring<Config::query_slots>::BYTES;
    static_assert(END == Config::shared_bytes || Config::tmem_columns > 0);
};

template <class Config> struct KeyStages : Ring<Config::stages> {
    using Layout = SharedLayout<Config>;
    // Warpgroups either all read every stage, for rows of their own, or take the stages in turn.
    static constexpr u32 TURNS = Config::splits_keys ? Config::warpgroups : 1;
    static_assert(Config::stages % TURNS == 0);

    DEVICE explicit KeyStages(u32 shared) : Ring<Config::stages>{shared + Layout::KEY_BARRIERS} {}

    DEVICE void init(u32 full_arrivals) const {
        Ring<Config::stages>::init(full_arrivals, Layout::CONSUMER_WARPS / TURNS);
    }

    DEVICE void advance_to_next_turn() {
        this->slot += TURNS;
        if (this->slot < Config::stages) return;
        this->slot -= Config::stages;
        this->parity ^= 1;
    }

    DEVICE u32 keys() const { return shared() + this->slot * Layout::KEY_BYTES; }
    DEVICE u32 scales() const { return shared() + Layout::SCALES + this->slot * Layout::SCALE_BYTES; }
    DEVICE u32 shared() const { return this->barriers - Layout::KEY_BARRIERS; }
};

// A slot holds a tile, its queries and their weights. A tile without rows is the last.
template <class Config> struct QuerySlots : Ring<Config::query_slots> {
    using Layout = SharedLayout<Config>;

    DEVICE explicit QuerySlots(u32 shared) : Ring<Config::query_slots>{shared + Layout::QUERY_BARRIERS} {}

    DEVICE void init() const { Ring<Config::query_slots>::init(1 + WARP_SIZE, Layout::CONSUMER_WARPS); }

    DEVICE void write(const Tile& tile) const {
        store_shared(details(), tile.sequence, tile.step, tile.rows, 0);
        store_shared(details() + 16, tile.first_key, tile.end_key, 0, 0);
    }

    DEVICE Tile read() const {
        int4 rows = load_shared_i32x4(details()), keys = load_shared_i32x4(details() + 16);
        return {u32(rows.x), u32(rows.y), u32(uniform(rows.z)), uniform(keys.x), uniform(keys.y)};
    }

    DEVICE u32 queries(u32 row) const {
        return shared() + Layout::QUERIES + this->slot * Layout::QUERY_BYTES + row * Layout::ROW_BYTES;
    }
    DEVICE u32 weight(u32 row, u32 head) const {
        return details() + Layout::TILE_BYTES + (row * Config::heads + head) * 4;
    }
    DEVICE u32 details() const { return shared() + Layout::DETAILS + this->slot * Layout::DETAIL_BYTES; }
    DEVICE u32 shared() const { return this->barriers - Layout::QUERY_BARRIERS; }
};
