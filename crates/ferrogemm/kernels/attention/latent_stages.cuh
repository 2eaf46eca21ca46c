// The shared memory of Hopper's latent kernel.
#pragma once
#include "attention/early_prefetch.cuh"
#include "attention/results.cuh"
#include "common/ring.cuh"
#include "ptx/wgmma.cuh"

// One ring holds a tile's queries and then its keys. A slot is full once they have landed, and is passed to the
// adders through its empty barrier. The weights of its keys, transposed, then take the place of their RoPE.
template <class Config> struct LatentStages {
    static constexpr u32 ADDER_WARPS = 2 * WARPGROUP_WARPS, ADDER_THREADS = ADDER_WARPS * WARP_SIZE;
    using Rows = Gatherer<Config, ADDER_THREADS>;
    static constexpr bool WIDENS = Config::format != PLAIN;
    static constexpr u32 SLOTS = Config::stages, QUERY_SLOTS = MMA_ROWS / Config::tile_keys;
    static constexpr u32 SLOT_BYTES = Panels<Config::tile_keys>::bytes(Config::head_size);
    // The loader is at most this many tiles past the scorer's.
    static constexpr u32 TILES_AHEAD = ceil_div(SLOTS, QUERY_SLOTS + 1), NOTES = 8;

    // The queries' last 16 columns, transposed. The scorer has no registers for them.
    static constexpr u32 LAST_QUERIES = SLOTS * SLOT_BYTES;
    // For each pair of rows: how the totals shrink in even and odd slots, and the softmax of even and odd tiles.
    static constexpr u32 SHRINKAGE_BYTES = MMA_ROWS * sizeof(f32), SOFTMAX_BYTES = 2 * SHRINKAGE_BYTES;
    static constexpr u32 SHRINKAGES = LAST_QUERIES + MMA_DEPTH * LINE_BYTES,
                         SOFTMAXES = SHRINKAGES + 2 * SHRINKAGE_BYTES;
    // Where each key of the loader's next eight steps lies. RoPE follows a scaled key.
    static constexpr u32 SOURCE_BYTES = Config::format == SCALED_FP8 ? sizeof(RowSource) : sizeof(LatentSource);
    static constexpr u32 SOURCES = SOFTMAXES + 2 * SOFTMAX_BYTES, SCALES = SOURCES + ADDER_THREADS * SOURCE_BYTES;
    static constexpr u32 FIRST_NOTE = SCALES + SLOTS * Rows::SCALE_BYTES;
    static constexpr u32 SCHEDULE = FIRST_NOTE + NOTES * QueryTile::BYTES, SCRATCH = SCHEDULE + Schedule<Config>::BYTES;
    static constexpr u32 RING = SCRATCH + Schedule<Config>::SCRATCH_BYTES, NOTE_RING = RING + Ring<SLOTS>::BYTES;
    static_assert(NOTE_RING + Ring<NOTES>::BYTES == Config::shared_bytes);

    // The adders may issue a step's products, and have issued them.
    using Turn = Meeting<2, Config::threads>;
    using Issued = Meeting<3, Config::threads>;

    u32 shared;

    DEVICE Ring<SLOTS> ring() const { return {shared + RING}; }
    DEVICE Barrier full_barrier(u32 slot) const { return Ring<SLOTS>{shared + RING, slot}.full_barrier(); }
    DEVICE u32 slot(u32 index) const { return shared + index * SLOT_BYTES; }
    DEVICE u32 scales(u32 index) const { return shared + SCALES + index * Rows::SCALE_BYTES; }

    // The scorer and the adders have the same rows in the same lanes.
    static DEVICE u32 row_pair() { return threadIdx.x % (WARPGROUP_WARPS * WARP_SIZE) / QUAD; }
    DEVICE u32 shrinkage(u32 index) const { return shared + SHRINKAGES + index % 2 * SHRINKAGE_BYTES + row_pair() * 8; }
    DEVICE u32 softmax(u32 index) const { return shared + SOFTMAXES + index % 2 * SOFTMAX_BYTES + row_pair() * 16; }

    // Of the block's `index`th tile.
    DEVICE u32 note(u32 index) const { return shared + FIRST_NOTE + index % NOTES * QueryTile::BYTES; }
    DEVICE Ring<NOTES> note_ring(u32 index) const { return {shared + NOTE_RING, index % NOTES, index / NOTES % 2}; }

    DEVICE void init() const {
        ring().init(WIDENS ? ADDER_WARPS : ADDER_THREADS, WARPGROUP_WARPS);
        note_ring(0).init(1, Config::threads / WARP_SIZE);
    }
};
