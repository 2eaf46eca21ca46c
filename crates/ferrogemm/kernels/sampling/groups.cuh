// The summaries of a row's groups, and reading again those that reach a floor.
#pragma once
#include "sampling/block.cuh"
#include "sampling/rule.cuh"

// Bounds on the key of a group's best token.
DEVICE Key most_of(u32 group, f32 largest) { return key_of(largest, group * GROUP); }
DEVICE Key least_of(u32 group, f32 largest) { return key_of(largest, group * GROUP + GROUP - 1); }

// Each thread of the drawing block looks after a run of groups.
DEVICE u32 run_length(const Row& row) { return ceil_div(row.groups(), THREADS); }

DEVICE void for_own_groups(const Row& row, auto visit) {
    const u32 first = threadIdx.x * run_length(row), end = smaller(first + run_length(row), row.groups());
    NO_UNROLL for (u32 group = first; group < end; ++group)
        visit(group, Summary{.bits = summary(group).bits});
}

template <class T> DEVICE T over_quad(T value, auto combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// The points of the group's tokens that `counts(index)`.
DEVICE u32 points_of(const Rule& rule, const Quarter& quarter, f32 largest, auto counts) {
    const f32 reference = reference_for(largest);
    u32 points = 0;
    UNROLL for (u32 index = 0; index < Quarter::COUNT; ++index)
        points += rule.points(counts(index) ? quarter[index] : -infinity(), reference);
    return over_quad(points, [](u32 a, u32 b) { return a + b; });
}

DEVICE u64 own_mass(const Row& row, const Rule& rule, f32 best) {
    u64 mass = 0;
    for_own_groups(row, [&](u32, Summary group) { mass += rule.mass_of_points(group.points, group.largest, best); });
    return mass;
}

// Lists the groups that may have a token at or above `floor`, and counts them.
DEVICE u32 list_groups(Block& block, const Row& row, Key floor) {
    const u32 first = threadIdx.x * run_length(row);
    u32 chosen = 0;
    for_own_groups(row, [&](u32 group, Summary known) {
        chosen |= u32(most_of(group, known.largest) >= floor) << (group - first);
    });
    const Sums<u32> places = block.scan<u32>(__popc(chosen));
    for (u32 place = places.before; chosen != 0; chosen &= chosen - 1) listed(row, place++) = first + __ffs(chosen) - 1;
    __syncthreads();
    return places.total;
}

template <u32 DEPTH> DEVICE void walk_listed(const Row& row, u32 count, auto take) {
    row.walk<DEPTH>(count, [&](u32 index) { return u32(listed(row, index)); }, [] {}, take);
}
