// The summaries of a row's groups, and reading again those that reach a floor.
#pragma once
#include "sampling/block.cuh"
#include "sampling/rule.cuh"

// The key of the group's best token is no less.
DEVICE Key least_of(u32 group, f32 largest) { return key_of(largest, group * GROUP + GROUP - 1); }

DEVICE bool may_reach(u32 group, f32 largest, Key floor) { return reaches(largest, group * GROUP, floor); }

// Hands each summary to one of the block's threads.
DEVICE void for_each_group(const Row& row, auto visit) {
    NO_UNROLL for (u32 group = threadIdx.x; group < row.groups(); group += THREADS)
        visit(group, Summary{.bits = summary(group).bits});
}

template <class T> DEVICE T over_quad(T value, auto combine) {
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return combine(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

DEVICE u32 quad_sum(u32 value) {
    return over_quad(value, [](u32 a, u32 b) { return a + b; });
}

// Where their order matters, each thread has a run of groups. An odd length spreads the runs over the banks.
DEVICE u32 run_length(const Row& row) { return ceil_div(row.groups(), THREADS) | 1; }

DEVICE u64 mass_of_run(const Row& row, const Rule& rule, f32 best) {
    const u32 first = threadIdx.x * run_length(row), end = smaller(first + run_length(row), row.groups());
    u64 mass = 0;
    NO_UNROLL for (u32 group = first; group < end; ++group) {
        const Summary known = {.bits = summary(group).bits};
        mass += rule.mass_of_points(known.points, known.largest, best);
    }
    return mass;
}

// Lists those of the warp's groups that may have a token at or above `floor`, and counts them.
DEVICE u32 list_groups(const Row& row, Span span, Key floor) {
    const u32 own = span.count_of_warp();
    u32 count = 0;
    NO_UNROLL for (u32 first = 0; first < own; first += WARP_SIZE) {
        const u32 index = first + lane_index(), group = span.group_of_warp(index);
        const bool is_chosen = index < own && may_reach(group, summary(group).largest, floor);
        const u32 chosen = __ballot_sync(ALL_LANES, is_chosen);
        if (is_chosen) listed(row, count + __popc(chosen & ((1u << lane_index()) - 1))) = group;
        count += __popc(chosen);
    }
    __syncwarp();
    return count;
}

DEVICE void walk_listed(const Row& row, u32 count, auto meanwhile, auto take) {
    row.walk<1>(count, [&](u32 index) { return u32(listed(row, index)); }, meanwhile, take);
}
