// The summaries of a row's groups, and reading again those that reach a floor.
#pragma once
#include "sampling/block.cuh"
#include "sampling/rule.cuh"
#include "sampling/team.cuh"

// Bounds on the key of a group's best token.
DEVICE Key most_of(u32 group, f32 largest) { return key_of(largest, group * GROUP); }
DEVICE Key least_of(u32 group, f32 largest) { return key_of(largest, group * GROUP + GROUP - 1); }

DEVICE Span all_of(const Row& row) { return {0, row.groups()}; }

// Each of a block's threads looks after a run of the groups.
DEVICE u32 run_length(Span groups) { return ceil_div(groups.count, THREADS); }

DEVICE void for_own_groups(Span groups, auto visit) {
    const u32 first = threadIdx.x * run_length(groups), end = smaller(first + run_length(groups), groups.count);
    NO_UNROLL for (u32 group = groups.first + first; group < groups.first + end; ++group)
        visit(group, Summary{.bits = summary(group).bits});
}

template <class T> DEVICE T over_quad(T value, auto combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE u32 quad_sum(u32 value) {
    return over_quad(value, [](u32 a, u32 b) { return a + b; });
}

DEVICE u64 own_mass(const Row& row, const Rule& rule, f32 best) {
    u64 mass = 0;
    for_own_groups(all_of(row),
                   [&](u32, Summary known) { mass += rule.mass_of_points(known.points, known.largest, best); });
    return mass;
}

// Lists those of the groups that may have a token at or above `floor`, and counts them.
DEVICE u32 list_groups(Block& block, const Row& row, Span groups, Key floor) {
    const u32 first = groups.first + threadIdx.x * run_length(groups);
    u32 chosen = 0;
    for_own_groups(groups, [&](u32 group, Summary known) {
        chosen |= u32(most_of(group, known.largest) >= floor) << (group - first);
    });
    const Sums<u32> places = block.scan<u32>(__popc(chosen));
    for (u32 place = places.before; chosen != 0; chosen &= chosen - 1) listed(row, place++) = first + __ffs(chosen) - 1;
    __syncthreads();
    return places.total;
}
