// A tile of attention's queries, and the keys that it sees. Where the kernel gathers, the rows of a tile are
// packed: each token has one for each of `pack` heads that share their keys.
#pragma once
#include "common/page_list.cuh"
#include "ptx/shared.cuh"

enum Mask : u32 { NO_MASK, TOP_LEFT, BOTTOM_RIGHT };
// As a tile's part: it takes all its keys, and so stores final results.
constexpr i32 WHOLE = -1;

struct QueryTile {
    static constexpr u32 BYTES = 48;

    // The sequence, and the head or pack of heads.
    i32 batch, head;
    // The first row's token and its place in the pack, and how many rows belong to the sequence.
    i32 token, phase, rows;
    // Where the sequence starts among the keys or in the page table, and its length.
    i32 first_key, keys;
    // How many keys the first token sees, before clamping. Each later token sees one more.
    i32 reach;
    // The steps through the keys. There is one even if the tile sees none.
    i32 key_begin, key_end;
    // Where its partial results go.
    i32 part;

    DEVICE void store(u32 note) const {
        store_shared(note, batch, head, token, phase);
        store_shared(note + 16, rows, first_key, keys, reach);
        store_shared(note + 32, key_begin, key_end, part, 0);
    }

    static DEVICE QueryTile load(u32 note) {
        int4 a = load_shared_i32x4(note), b = load_shared_i32x4(note + 16), c = load_shared_i32x4(note + 32);
        return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y, c.z};
    }

    // With what steers a mainloop in uniform registers.
    DEVICE QueryTile steering() const {
        return {batch,     head,          token,          uniform(phase),     uniform(rows),
                first_key, uniform(keys), uniform(reach), uniform(key_begin), uniform(key_end),
                part};
    }
};

DEVICE u64 row_address(const HeadsView& view, u32 batch, u32 head, u32 row) {
    return view.address + batch * view.batch_bytes + head * view.head_bytes + row * view.row_bytes;
}

struct Sequence { Extent queries, keys; };
struct QueryRow { u32 head, token; };

template <class Config> struct Tiles {
    static DEVICE u32 pack(const Work& work) { return Config::gathers ? work.pack.value : 1; }

    static DEVICE u32 count(const Work& work, u32 queries) {
        return ceil_div<u32>(queries * pack(work), Config::tile_rows);
    }

    // How many tokens after the tile's first a row's is.
    static DEVICE i32 token_of(const Work& work, const QueryTile& tile, i32 row) {
        return Config::gathers ? u32(tile.phase + row) / work.pack : row;
    }

    static DEVICE QueryRow locate(const Work& work, const QueryTile& tile, i32 row) {
        u32 token = token_of(work, tile, row),
            in_pack = Config::gathers ? tile.phase + row - token * work.pack.value : 0;
        return {tile.head * pack(work) + in_pack, tile.token + token};
    }

    // Where the keys start for a token with this reach.
    static DEVICE i32 window_start(const Work& work, i32 reach) {
        return Config::has_window ? larger(reach, work.window) - work.window : 0;
    }

    static DEVICE i32 visible_end(const Work& work, const QueryTile& tile, i32 row) {
        return clamp(tile.reach + token_of(work, tile, row), 0, tile.keys);
    }

    static DEVICE i32 reach_of(const Work& work, const Sequence& sequence, i32 token) {
        i32 cached = work.mask == BOTTOM_RIGHT ? sequence.keys.count - sequence.queries.count : 0;
        return work.mask == NO_MASK ? sequence.keys.count : cached + token + 1;
    }

    template <class Volatility = Settled> static DEVICE Sequence sequence(const Work& work, u32 index) {
        Sequence sequence{{0, work.queries}, {0, work.keys}};
        if (work.query_offsets.address != 0)
            sequence.queries = between_offsets<Volatility>(work.query_offsets, index, work.queries);
        if (work.key_offsets.address != 0)
            sequence.keys = between_offsets<Volatility>(work.key_offsets, index, work.keys);
        if (Config::gathers && work.pages.table != 0) sequence.keys = listed_keys<Volatility>(work.pages, index);
        return sequence;
    }

    // The `index`th tile of one head, with all its keys.
    static DEVICE QueryTile tile(const Work& work, const Sequence& sequence, u32 batch, u32 head, u32 index) {
        u32 row = index * Config::tile_rows, token = Config::gathers ? row / work.pack : row;
        QueryTile tile{i32(batch),
                       i32(head),
                       i32(sequence.queries.first + token),
                       i32(row - token * pack(work)),
                       smaller<i32>(sequence.queries.count * pack(work) - row, Config::tile_rows),
                       sequence.keys.first,
                       sequence.keys.count,
                       reach_of(work, sequence, token)};
        // Steps start at multiples of their size, so that a row's sums do not depend on its tile.
        tile.key_begin = u32(window_start(work, tile.reach)) / Config::tile_keys * Config::tile_keys;
        tile.key_end = larger(visible_end(work, tile, tile.rows - 1), tile.key_begin + 1);
        tile.part = WHOLE;
        return tile;
    }

    // Whether a sequence's keys are divided among the blocks, or else its tiles are dealt to them whole.
    static DEVICE bool is_split(const Work& work, const Sequence& sequence) {
        u32 tiles = count(work, sequence.queries.count);
        bool is_short_of_tiles = tiles * work.heads <= work.split.most_tiles_in_all;
        return Config::gathers
               && (tiles <= work.split.most_tiles
                   || (is_short_of_tiles && sequence.queries.count <= sequence.keys.count / 4));
    }
};
