// Reads any description of row groups as a list of segments. Whatever device memory holds, the segments lie
// inside the tensors and do not overlap. `ops/gemm/cpu/grouped.rs` follows the same rules.
#pragma once
#include "common/warp_scan.cuh"
#include "gemm/schedule/entries.cuh"

struct Segment {
    i32 group;
    // The matrix of the grouped operand, and of the output.
    i32 matrix;
    // Rows from `start` to `end` are live. Those from there to `zeros_end` are to be zeroed.
    i32 start, end, zeros_end;
};

DEVICE i32 aligned_row(const RowGroupsView& groups, i32 row, u32 step) {
    return smaller<u32>(round_up<u32>(row, step), groups.rows);
}

DEVICE Segment with_padding(const RowGroupsView& groups, Segment segment, i32 next_start) {
    segment.zeros_end = smaller(aligned_row(groups, segment.end, groups.zeros_alignment), next_start);
    return segment;
}

// One warp calls either of these. `visit` gets 32 segments at a time, one in each lane, some of them empty.
// This one is for a few labels: each lane takes a row, and has the run that ends with it.
template <class Label> DEVICE void for_each_labelled_segment(const RowGroupsView& labels, auto visit) {
    i32 reached = 0;
    NO_UNROLL for (i32 first = 0; first < labels.rows; first += WARP_SIZE) {
        const i32 next = first + lane_index() + 1;
        const Label own = read_label<Label>(labels, next - 1), following = read_label<Label>(labels, next);
        const i32 group = group_of_label(labels, own);
        const bool is_last = next == labels.rows || group != group_of_label(labels, following);
        const i32 end = running_max(is_last ? next : reached), previous_end = __shfl_up_sync(ALL_LANES, end, 1);
        const i32 start = lane_index() == 0 ? reached : previous_end;
        reached = from_last_lane(end);
        visit(with_padding(labels, {group, 0, start, group < labels.count ? end : start}, end));
    }
}

// This one is for the other forms, and for labels that come with a list of their runs.
DEVICE void for_each_listed_segment(const RowGroupsView& groups, auto visit) {
    enum Form : u32 { LABELS, ENDS, OFFSETS, COUNTS };
    auto entry = [&](i32 index) { return read_entry(groups, index); };
    auto aligned = [&](i32 row, u32 step) { return aligned_row(groups, row, step); };
    // The number of runs of equal labels, then where each starts, then the number of rows.
    const i32* runs = global_pointer<i32>(groups.runs);

    i32 entries = groups.form == LABELS ? runs[0] : groups.count + (groups.form == OFFSETS);
    // Reading ahead spares each trip but the first its wait for L2.
    constexpr u32 AHEAD = 4;
    i32 upcoming[AHEAD];
    auto entry_or_zero = [&](u32 index) { return groups.form != LABELS && index < u32(entries) ? entry(index) : 0; };
    UNROLL for (u32 trip = 0; trip < AHEAD; ++trip)
        upcoming[trip] = entry_or_zero(trip * WARP_SIZE + lane_index());
    i32 reached = 0;
    NO_UNROLL for (i32 first = 0; first < entries; first += WARP_SIZE) {
        i32 index = first + lane_index();
        i32 value = upcoming[0];
        UNROLL for (u32 trip = 1; trip < AHEAD; ++trip)
            upcoming[trip - 1] = upcoming[trip];
        upcoming[AHEAD - 1] = entry_or_zero(index + AHEAD * WARP_SIZE);
        Segment segment{index, 0, 0, 0, 0};
        i32 next_start = groups.rows;
        if (groups.form == LABELS) {
            if (index < entries) {
                segment.start = runs[1 + index];
                segment.end = next_start = runs[2 + index];
                segment.group = entry(segment.start);
                if (u32(segment.group) >= u32(groups.count)) segment.end = segment.start;
            }
        } else if (groups.form == COUNTS) {
            segment.matrix = index;
            segment.end = clamp(value, 0, groups.rows);
        } else {
            i32 end = running_max(larger(reached, smaller(value, groups.rows)));
            i32 previous_end = __shfl_up_sync(ALL_LANES, end, 1);
            segment.start = aligned(lane_index() == 0 ? reached : previous_end, groups.alignment);
            segment.end = larger(end, segment.start);
            if (index != entries - 1) next_start = aligned(end, groups.alignment);
            reached = from_last_lane(end);
            // The first offset only says where the first group starts.
            if (groups.form == OFFSETS && --segment.group < 0) segment.start = segment.end;
        }
        visit(with_padding(groups, segment, next_start));
    }
}
