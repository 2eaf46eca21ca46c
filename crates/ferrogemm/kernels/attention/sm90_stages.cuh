// The Hopper kernel's shared memory.
#pragma once
#include "attention/results.cuh"
#include "attention/schedule.cuh"
#include "common/ring.cuh"
#include "ptx/wgmma.cuh"

constexpr u32 WARPGROUP_THREADS = WARPGROUP_WARPS * WARP_SIZE;

// One ring holds tiles of queries with their descriptions. The other holds keys and values in the
// order of their use, where each tile of values comes after the next tile of keys.
template <class Config> struct AttentionStages {
    static constexpr u32 QUERY_SLOTS = 2, CONSUMER_WARPS = Config::tile_rows / WARP_ROWS;
    static constexpr u32 QUERY_BYTES = Panels<Config::tile_rows>::bytes(Config::head_size),
                         STAGE_BYTES = Panels<Config::tile_keys>::bytes(Config::head_size);
    static constexpr u32 STAGES = QUERY_SLOTS * QUERY_BYTES, NOTES = STAGES + Config::stages * STAGE_BYTES;
    static constexpr u32 SCRATCH = NOTES + QUERY_SLOTS * QueryTile::BYTES;
    static constexpr u32 QUERY_RING = SCRATCH + Config::gathers * Schedule<Config>::SCRATCH_BYTES,
                         STAGE_RING = QUERY_RING + Ring<QUERY_SLOTS>::BYTES;
    static constexpr u32 PRODUCER_BARRIER = STAGE_RING + Ring<Config::stages>::BYTES;
    static_assert(PRODUCER_BARRIER + Barrier::BYTES == Config::shared_bytes);

    u32 shared;
    Ring<QUERY_SLOTS> queries{shared + QUERY_RING};
    Ring<Config::stages> operands{shared + STAGE_RING};

    DEVICE void init(u32 query_arrivals, u32 operand_arrivals) const {
        queries.init(query_arrivals, CONSUMER_WARPS);
        operands.init(operand_arrivals, CONSUMER_WARPS);
        producer_barrier().init(1);
    }

    DEVICE u32 query_address(u32 slot) const { return shared + slot * QUERY_BYTES; }
    // A tile without rows follows the last.
    DEVICE u32 note(u32 slot) const { return shared + NOTES + slot * QueryTile::BYTES; }
    DEVICE u32 operand_address(u32 slot) const { return shared + STAGES + slot * STAGE_BYTES; }
    DEVICE u32 operand_address() const { return operand_address(operands.slot); }
    DEVICE Barrier producer_barrier() const { return {shared + PRODUCER_BARRIER}; }
};
