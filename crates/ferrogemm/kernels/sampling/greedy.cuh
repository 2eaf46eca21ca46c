// The first token with a row's highest score.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "sampling/row.cuh"
#include "sampling/team.cuh"

DEVICE void greedy(const Parameters& parameters) {
    constexpr u32 MOST_WARPS = Config::LARGEST_TEAM * WARPS;
    __shared__ u64 barrier;
    __shared__ Key of_warp[MOST_WARPS];
    Team team = Team::join(parameters, barrier);
    const Row row = Row::of(parameters, team.row);
    const Span share = team.share(parameters, row.groups());
    wait_for_previous_kernel();
    allow_next_kernel();

    // The loop notes only the group. Each warp then finds its one token, most likely in L1.
    f32 best = parameters.are_logits ? -infinity() : 0;
    u32 best_group = Row::NO_GROUP;
    row.walk<Config::DEPTH>(
        share.count, [&](u32 index) { return share.first + index; }, [&] { team.open(); },
        [&](u32 group, const Quarter& quarter) {
            const f32 largest = quarter.largest();
            if (largest > best) best = largest, best_group = group;
        });
    const Key found = warp_max(key_of(best, best_group * GROUP));
    const Key own = key_of(score_of(found), row.first_with_score(found));
    if (lane_index() == 0) team.report(of_warp[team.rank * WARPS + threadIdx.x / WARP_SIZE], own);
    if (!team.leads()) return;

    team.receive((team.size - 1) * WARPS);
    if (warp_index() > 0) return;
    Key first = 0;
    UNROLL for (u32 warp = 0; warp < MOST_WARPS; warp += WARP_SIZE)
        if (warp + lane_index() < team.size * WARPS) first = larger(first, of_warp[warp + lane_index()]);
    first = warp_max(first);
    if (threadIdx.x == 0) store_token(parameters, team.row, token_of(first));
}
