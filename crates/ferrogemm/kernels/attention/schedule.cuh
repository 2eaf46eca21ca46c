// Attention's tile scheduler. A unit is one tile of queries, or a long tile and a short one of the same head,
// which gives all units of a sequence the same cost under a causal mask.
#pragma once
#include "common/strided.cuh"
#include "ptx/dependent_launch.cuh"

struct QueryTile {
    i32 batch, head;
    // The first row, and how many belong to the sequence.
    i32 row, rows;
    // All keys of the sequence.
    i32 first_key, keys;
    // How many keys the first row sees, before clamping. Each later row sees one more.
    i32 reach;

    DEVICE i32 visible(i32 row_in_tile) const { return clamp(reach + row_in_tile, 0, keys); }
};

DEVICE u64 row_address(const HeadsView& view, u32 batch, u32 head, u32 row) {
    return view.address + batch * view.batch_bytes + head * view.head_bytes + row * view.row_bytes;
}

struct Sequence {
    i32 first_query, queries, first_key, keys;
    u32 first_unit;
};

DEVICE i32 clamped_offset(const OffsetsView& offsets, u32 index, i32 tokens) {
    u64 address = offsets.address + index * offsets.entry_bytes;
    return clamp<i64>(offsets.is_i64 ? *global_pointer<i64>(address) : *global_pointer<i32>(address), 0, tokens);
}

// For varlen batches, whose offsets (`cu_seqlens`) the host does not know. For each head, sequence i owns the
// units from i + its first query / `unit_rows` on, which are enough for it and need no running total.
DEVICE Sequence find_sequence(const Work& work, u32 unit, u32 unit_rows) {
    auto first_query = [&](u32 index) { return clamped_offset(work.query_offsets, index, work.queries); };
    wait_for_previous_kernel();
    u32 index = 0, place = unit / work.heads;
    NO_UNROLL for (u32 end = work.sequences; end - index > 1;) {
        u32 middle = (index + end) / 2;
        if (middle + first_query(middle) / unit_rows <= place) index = middle;
        else end = middle;
    }
    i32 query = first_query(index), key = clamped_offset(work.key_offsets, index, work.keys);
    return {query, larger(first_query(index + 1) - query, 0), key,
            larger(clamped_offset(work.key_offsets, index + 1, work.keys) - key, 0),
            (index + query / unit_rows) * work.heads};
}

// A unit has one part or, if `is_paired`, two. A part may turn out to have no rows.
template <u32 TILE_ROWS> DEVICE QueryTile find_tile(const Work& work, u32 unit, u32 is_paired, u32 part) {
    enum Mask : u32 { NONE, TOP_LEFT, BOTTOM_RIGHT };
    Sequence sequence{0, work.queries, 0, work.keys, 0};
    if (work.sequences > 0) sequence = find_sequence(work, unit, TILE_ROWS << is_paired);
    u32 tiles = ceil_div<u32>(sequence.queries, TILE_ROWS), units_per_head = (tiles + is_paired) >> is_paired;
    u32 index = unit - sequence.first_unit;
    if (unit < sequence.first_unit || index / work.all_heads >= units_per_head) return {};

    // The heads of a band take turns, from their last tiles, which see most keys, to their first.
    u32 first_head = index / work.band / units_per_head * work.band,
        width = smaller(work.band, work.all_heads - first_head);
    index -= first_head * units_per_head;
    u32 rank = index / width, head = first_head + index % width, opposite = tiles - 1 - rank;
    if (part == 1 && rank == opposite) return {};
    i32 row = (part == 1 ? rank : opposite) * TILE_ROWS,
        cached = work.mask == BOTTOM_RIGHT ? sequence.keys - sequence.queries : 0;
    return {i32(head / work.heads),
            i32(head % work.heads),
            sequence.first_query + row,
            smaller<i32>(sequence.queries - row, TILE_ROWS),
            sequence.first_key,
            sequence.keys,
            work.mask == NONE ? sequence.keys : cached + row + 1};
}
