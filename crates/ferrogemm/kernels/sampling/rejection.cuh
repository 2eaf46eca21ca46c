// Drawing among many tokens: propose one by mass, until top-p and min-p allow it.
#pragma once
#include "sampling/groups.cuh"

// The lane whose weight spans the target, when those of all lanes are laid end to end.
template <class T> DEVICE u32 lane_spanning(T through, T target) {
    return __popc(__ballot_sync(ALL_LANES, through <= target));
}

// A group by its mass, and then one of its tokens by its points. Every warp finds the same.
DEVICE Key propose(Block& block, const Row& row, const Rule& rule, f32 best, Key floor, Sums<u64> masses, u32 attempt) {
    const Fractions random = random_fractions(shared().seed, shared().counter, attempt);
    const u64 target = fraction_of(masses.total, random.first);
    const Pair run = block.broadcast(masses.spans(target), {threadIdx.x, target - masses.before});

    const u32 first = u32(run.first) * run_length(row);
    Summary known = {};
    if (lane_index() < run_length(row) && first + lane_index() < row.groups())
        known.bits = summary(first + lane_index()).bits;
    const u64 mass = known.points != 0 ? rule.mass_of_points(known.points, known.largest, best) : 0;
    const u32 in_run = lane_spanning(running_sum(mass), run.second);

    const u32 token = (first + in_run) * GROUP + 2 * lane_index();
    const f32 reference = reference_for(from_lane(known.largest, in_run)), scores[2] = {row[token], row[token + 1]};
    u32 points[2];
    UNROLL for (u32 index = 0; index < 2; ++index)
        points[index] = reaches(scores[index], token + index, floor) ? rule.points(scores[index], reference) : 0;
    const u32 through = running_sum(points[0] + points[1]), point = fraction_of(from_last_lane(through), random.second);
    const Key key = point < through - points[1] ? key_of(scores[0], token) : key_of(scores[1], token + 1);
    return from_lane(key, lane_spanning(through, point));
}

// Reads again the groups that reach `floor`, and returns this thread's part of the mass from there up.
// If it `narrows`, the summaries forget all tokens below.
DEVICE u64 weigh_from(Block& block, const Row& row, const Rule& rule, f32 best, Key floor, bool narrows) {
    const u32 count = list_groups(block, row, floor);
    if (narrows) {
        for_own_groups(row, [&](u32 group, Summary known) {
            if (most_of(group, known.largest) < floor) summary(group).points = 0;
        });
        __syncthreads();
    }
    u64 mass = 0;
    walk_listed<Config::REREAD_DEPTH>(row, count, [&](u32 group, const Quarter& quarter) {
        const bool is_real = group != Row::NO_GROUP;
        const f32 largest = is_real ? summary(group).largest : 0;
        const u32 points = points_of(rule, quarter, largest, [&](u32 index) {
            return reaches(quarter[index], Quarter::token(group, index), floor);
        });
        if (is_real && threadIdx.x % QUAD == 0) {
            mass += rule.mass_of_points(points, largest, best);
            if (narrows) summary(group).points = points;
        }
        __syncwarp();
    });
    __syncthreads();
    return mass;
}

// From the summaries alone: the least and the most mass that tokens before `key` can have.
DEVICE Pair bound_mass_before(Block& block, const Row& row, const Rule& rule, f32 best, Key key) {
    Pair bounds = {};
    for_own_groups(row, [&](u32 group, Summary known) {
        if (most_of(group, known.largest) <= key) return;
        const u32 of_best = ARE_LOGITS ? u32(UNIT) : rule.points(known.largest, reference_for(known.largest));
        if (least_of(group, known.largest) > key) bounds.first += rule.mass_of_points(of_best, known.largest, best);
        bounds.second += rule.mass_of_points(known.points, known.largest, best);
    });
    return block.sum(bounds);
}

// `floor` is that of the top k.
DEVICE u32 draw_by_rejection(Block& block, const Row& row, const Rule& rule, f32 best, Key floor) {
    Sums<u64> masses;
    u64 nucleus;
    Key proposed, rejected = 0;
    // A step either narrows the proposals to the floor, or weighs what comes before a doubtful one.
    bool narrows = rule.top_k != 0, is_doubtful = false;
    NO_UNROLL for (u32 attempt = 0;;) {
        u64 own = 0;
        if (narrows || is_doubtful) own = weigh_from(block, row, rule, best, narrows ? floor : proposed + 1, narrows);
        if (is_doubtful) {
            if (block.sum({own}).first < nucleus) return token_of(proposed);
            is_doubtful = false;
        } else {
            if (narrows || attempt == 0) masses = block.scan(own_mass(row, rule, best));
            if (attempt == 0) nucleus = rule.nucleus(rule.is_joint ? shared().whole_mass : masses.total);
            // Only scores that change under the kernel leave no mass.
            if (masses.total == 0) return 0;
            proposed = propose(block, row, rule, best, floor, masses, attempt);
            narrows = false;
            if (rule.passes_min_p(score_of(proposed), best) && proposed > rejected) {
                if (!rule.has_top_p()) return token_of(proposed);
                const Pair bounds = bound_mass_before(block, row, rule, best, proposed);
                if (bounds.second < nucleus) return token_of(proposed);
                is_doubtful = bounds.first < nucleus;
                if (is_doubtful) continue;
            }
        }
        rejected = larger(rejected, proposed);
        narrows = ++attempt >= Config::PLAIN_ATTEMPTS;
        if (narrows) floor = rejected + 1;
    }
}
