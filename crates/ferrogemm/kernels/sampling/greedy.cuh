// The first token with a row's highest score.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "sampling/row.cuh"
#include "sampling/team.cuh"

DEVICE Key warp_max(Key key) {
    const u32 high = __reduce_max_sync(ALL_LANES, u32(key >> 32));
    return Key(high) << 32 | __reduce_max_sync(ALL_LANES, u32(key >> 32) == high ? u32(key) : 0);
}

// The first token that has the score of `best`, in the group that this key names. A whole warp calls it.
DEVICE u32 first_with_score(const Row& row, Key best) {
    const u32 token = token_of(best) + lane_index(), other = token + WARP_SIZE;
    const f32 score = row[token], other_score = row[other], wanted = score_of(best);
    const u32 found = __reduce_min_sync(ALL_LANES, score == wanted ? token : other_score == wanted ? other : ~0u);
    return found < row.tokens ? found : 0;
}

DEVICE void greedy(const Parameters& parameters) {
    __shared__ u64 barrier;
    __shared__ Team::WarpWords warp_words;
    Team team = Team::join(parameters, barrier);
    const Row row = Row::of(parameters, team.row);
    const Span share = team.share(parameters, row.groups());
    wait_for_previous_kernel();
    allow_next_kernel();

    // The loop notes only the group. Each warp then finds its one token, most likely in L1.
    f32 best = parameters.are_logits ? -infinity() : 0;
    u32 best_group = Row::NO_GROUP;
    row.walk(
        share, [&] { team.wait(); },
        [&](u32 group, const Quarter& quarter) {
            const f32 largest = quarter.largest();
            if (largest > best) best = largest, best_group = group;
        });
    const Key found = warp_max(key_of(best, best_group * GROUP));
    team.report_for_warp(warp_words, key_of(score_of(found), first_with_score(row, found)));
    if (!team.leads()) return;

    team.receive(team.warps_of_helpers());
    if (warp_index() > 0) return;
    Key first = 0;
    team.for_words(warp_words, [&](Key key) { first = larger(first, key); });
    first = warp_max(first);
    if (threadIdx.x == 0) store_token(parameters, team.row, token_of(first));
}
