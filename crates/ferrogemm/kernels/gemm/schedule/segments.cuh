// Reads any description of row groups as a list of segments. Whatever device memory holds, the segments lie
// inside the tensors and do not overlap. `ops/gemm/cpu/grouped.rs` follows the same rules.
#pragma once
#include "common/strided.cuh"
#include "common/warp_scan.cuh"

struct Segment {
    i32 group;
    // The matrix of the grouped operand, and of the output.
    i32 matrix;
    // Rows from `start` to `end` are live. Those from there to `zeros_end` are to be zeroed.
    i32 start, end, zeros_end;
};

// One warp calls this. `visit` gets 32 segments at a time, one in each lane, some of them empty.
DEVICE void for_each_segment(const RowGroupsView& groups, auto visit) {
    enum Form : u32 { LABELS, ENDS, OFFSETS, COUNTS };
    auto entry = [&](i32 index) -> i32 {
        const u64 address = groups.address + u32(index) * groups.entry_bytes;
        // Ahead of the wait for the previous kernel, L1 may still hold an earlier call's entries.
        if (groups.is_settled) return *global_pointer<volatile i32>(address);
        return *global_pointer<i32>(address);
    };
    auto aligned = [&](i32 row, u32 step) { return i32(smaller<u32>(round_up<u32>(row, step), groups.rows)); };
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
        segment.zeros_end = smaller(aligned(segment.end, groups.zeros_alignment), next_start);
        visit(segment);
    }
}
