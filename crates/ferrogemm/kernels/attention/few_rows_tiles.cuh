// What the kernels for few rows share: a last warp that notes the tiles for the others and fetches their queries,
// and `mma.sync` on E4M3 that is widened in registers.
#pragma once
#include "attention/early_prefetch.cuh"
#include "attention/merged.cuh"
#include "common/ring.cuh"

template <class Config> struct NotedTiles {
    using Queries = Panels<Config::tile_rows>;
    static constexpr u32 WORKERS = Config::threads / WARP_SIZE - 1, NOTES = Config::stages + 1;
    static constexpr u32 QUERY_BYTES = Queries::bytes(Config::head_size), FIRST_NOTE = NOTES * QUERY_BYTES;
    static constexpr u32 SCRATCH = FIRST_NOTE + NOTES * QueryTile::BYTES;
    static constexpr u32 RING = SCRATCH + Schedule<Config>::SCRATCH_BYTES, BYTES = RING + Ring<NOTES>::BYTES;

    u32 shared;

    DEVICE Ring<NOTES> ring() const { return {shared + RING}; }
    DEVICE u32 note(u32 slot) const { return shared + FIRST_NOTE + slot * QueryTile::BYTES; }
    DEVICE u32 queries(u32 slot) const { return shared + slot * QUERY_BYTES; }

    // A tile without rows follows the last.
    DEVICE QueryTile wait_for(Ring<NOTES> ring) const {
        ring.wait_until_full();
        return QueryTile::load(note(ring.slot)).steering();
    }

    DEVICE void note_all(const Parameters& parameters, Schedule<Config> schedule) const {
        if (lane_index() == 0) schedule.clear_notes(parameters.work);
        NO_UNROLL for (auto notes = ring();; notes.advance()) {
            QueryTile tile = schedule.next(parameters.work, lane_index() == 0);
            notes.wait_until_empty();
            __syncwarp();
            Gatherer<Config, WARP_SIZE> rows{lane_index()};
            if (tile.rows > 0) rows.template copy_queries<Config::tile_rows>(parameters, tile, 0, queries(notes.slot));
            notes.full_barrier().arrive_after_copies();
            if (lane_index() == 0) {
                tile.store(note(notes.slot));
                notes.full_barrier().arrive();
            }
            if (tile.rows == 0) break;
            KeyFinder<Config>::prefetch_table(parameters.work, tile);
        }
        wait_for_own_copies();
    }

    // The whole block calls this, and only the workers come back with true.
    DEVICE bool begin(const Parameters& parameters) const {
        if (threadIdx.x == 0) ring().init(WARP_SIZE + 1, WORKERS);
        __syncwarp();
        Schedule<Config> schedule = begin_gathering<Config>(parameters, shared + SCRATCH);
        __syncthreads();
        if (warp_index() < WORKERS) return true;
        note_all(parameters, schedule);
        return false;
    }

    // Runs some steps ahead of its warp's products, from one tile into the next.
    struct Cursor {
        Ring<NOTES> ring;
        QueryTile tile;
        i32 key;
        u32 stage = 0;

        DEVICE explicit Cursor(NotedTiles tiles) : ring(tiles.ring()) { begin_tile(tiles); }

        DEVICE void begin_tile(NotedTiles tiles) {
            tile = tiles.wait_for(ring);
            ring.advance();
            key = tile.key_begin;
        }

        // Whether it has begun another tile.
        DEVICE bool advance_key(NotedTiles tiles) {
            key += Config::tile_keys;
            if (key < tile.key_end) return false;
            begin_tile(tiles);
            return true;
        }

        DEVICE void advance_stage() { stage = stage == Config::stages - 1 ? 0 : stage + 1; }
    };

    // For 32 columns of a key's codes, the `pair`th from `first_pair` on. A lane's word of those has four
    // neighbouring columns, so its queries have the same four.
    DEVICE void load_queries(u32 slot, u32 first_pair, u32 pair, u32 (&words)[2][4]) const {
        UNROLL for (u32 half = 0; half < 2; ++half) {
            u32 chunk = 4 * first_pair + lane_col() / 4;
            u32 address = queries(slot) + Queries::offset(lane_row() + 8 * half, chunk) + lane_index() % 2 * 8;
            UNROLL for (u32 step = 0; step < 2; ++step) {
                u64 four = load_shared_u64(Queries::at_step(address, 2 * pair + step));
                words[step][half] = four;
                words[step][2 + half] = four >> 32;
            }
        }
    }
};

// Adds to the scores of 16 keys, over 32 columns.
template <class Element> DEVICE void score_codes(f32 (&scores)[8], const u32 (&queries)[2][4], u32 address) {
    u32 codes[4];
    load_matrices(codes, address);
    UNROLL for (u32 i = 0; i < 4; ++i)
        warp_mma<Element>(scores + i % 2 * 4, queries[i / 2], widen_pair<Element>(codes[i], 0),
                          widen_pair<Element>(codes[i], 1));
}

// Adds 16 keys' values to 32 columns. Values and weights are FP16 whatever the queries are, since E4M3 widens to
// that most cheaply.
DEVICE void add_codes(f32* totals, const u32 (&weights)[4], u32 address) {
    // Each word has two columns of two keys.
    u32 codes[4];
    load_matrices_transposed(codes, address);
    UNROLL for (u32& word : codes)
        word = __byte_perm(word, 0, 0x3120);
    UNROLL for (u32 i = 0; i < 4; ++i)
        warp_mma<f16>(totals + 4 * i, weights, widen_pair<f16>(codes[i / 2 * 2], i % 2),
                      widen_pair<f16>(codes[i / 2 * 2 + 1], i % 2));
}

// Those totals have the even ones of each 16 columns and then the odd ones. These are a lane's four neighbours.
DEVICE float4 neighbours(const f32* totals, u32 sixteen, u32 half) {
    const f32* own = totals + 8 * sixteen + 2 * half;
    return {own[0], own[4], own[1], own[5]};
}
