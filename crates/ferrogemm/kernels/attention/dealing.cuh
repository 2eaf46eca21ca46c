// Deals whole tiles of queries to the blocks. A unit is one tile, or a long tile and a short one of the same
// head, which gives all units of a sequence the same cost under a causal mask.
#pragma once
#include "attention/tile.cuh"
#include "ptx/dependent_launch.cuh"

template <class Config> struct Dealing {
    using Of = Tiles<Config>;

    // For varlen batches, whose offsets (`cu_seqlens`) the host does not know. For each head, sequence i owns the
    // units from i + its first row / `unit_rows` on, which are enough for it and need no running total.
    static DEVICE u32 first_place(const Work& work, u32 sequence, u32 unit_rows) {
        return sequence + clamped_entry(work.query_offsets, sequence, work.queries) * Of::pack(work) / unit_rows;
    }

    static DEVICE u32 find_sequence(const Work& work, u32 place, u32 unit_rows) {
        u32 index = 0;
        NO_UNROLL for (u32 end = work.sequences; end - index > 1;) {
            u32 middle = (index + end) / 2;
            if (first_place(work, middle, unit_rows) <= place) index = middle;
            else end = middle;
        }
        return index;
    }

    // A unit has one part or, if `is_paired`, two. A part may turn out to have no rows.
    static DEVICE QueryTile find_tile(const Work& work, u32 unit, u32 is_paired, u32 part) {
        u32 batch = 0, first_unit = 0, queries = work.queries;
        if (work.query_offsets.address != 0) {
            wait_for_previous_kernel();
            batch = find_sequence(work, unit / work.heads, Config::tile_rows << is_paired);
            first_unit = first_place(work, batch, Config::tile_rows << is_paired) * work.heads;
            queries = between_offsets(work.query_offsets, batch, work.queries).count;
        }
        u32 tiles = Of::count(work, queries), units_per_head = (tiles + is_paired) >> is_paired;
        u32 index = unit - first_unit;
        QueryTile tile{};
        if (unit >= first_unit && index / work.all_heads < units_per_head) {
            // The heads of a band take turns, from their last tiles, which see most keys, to their first.
            u32 first_head = index / work.band / units_per_head * work.band,
                width = smaller(work.band, work.all_heads - first_head);
            index -= first_head * units_per_head;
            u32 rank = index / width, head = first_head + index % width, opposite = tiles - 1 - rank;
            batch += head / work.heads;
            Sequence sequence = Of::sequence(work, batch);
            tile = Of::tile(work, sequence, batch, head % work.heads, part == 1 ? rank : opposite);
            if ((part == 1 && rank == opposite) || Of::is_split(work, sequence)) tile.rows = 0;
        }
        return tile;
    }

    // A persistent block counts its steps from zero while this holds.
    static DEVICE bool has_step(const Work& work, u32 step) {
        return (step >> work.is_paired) < ceil_div(work.units, gridDim.x);
    }

    static DEVICE QueryTile tile_at(const Work& work, u32 step) {
        // Rounds go to and fro, so the block with the longest tile of one has the shortest of the next.
        u32 round = step >> work.is_paired;
        u32 unit = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        return find_tile(work, unit, work.is_paired, step & work.is_paired);
    }
};
