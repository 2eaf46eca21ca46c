// Draws a token from each row. A team reads the row once, and its leader goes on from the summaries of the groups.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "sampling/rejection.cuh"
#include "sampling/team.cuh"
#include "sampling/top_k.cuh"

DEVICE Rule summarize(const Parameters& parameters, const Team& team, const Row& row) {
    const Share share = Share::of(parameters, team.rank, row.groups());
    Rule rule;
    const auto meanwhile = [&] {
        const bool keeps_state = team.leads() && threadIdx.x == THREADS - 1;
        u64 seed, counter;
        if (keeps_state) {
            seed = element<u64>(parameters.state, 0, team.row, 0);
            counter = element<u64>(parameters.state, 0, team.row, 1);
        }
        rule = Rule::of(parameters, team.row);
        if (keeps_state) {
            shared().seed = seed, shared().counter = counter;
            element<u64>(parameters.state, 0, team.row, 1) = counter + 1;
        }
        __syncwarp();
        team.open(row.groups() - share.count);
    };
    row.walk<Config::DEPTH>(
        share.count, [&](u32 index) { return share.first + index; }, meanwhile,
        [&](u32 group, const Quarter& quarter) {
            Summary found = {};
            found.largest = over_quad(quarter.largest(), [](f32 a, f32 b) { return fmaxf(a, b); });
            if (rule.weighs_all()) found.points = points_of(rule, quarter, found.largest, [](u32) { return true; });
            if (group != Row::NO_GROUP && threadIdx.x % QUAD == 0) team.report(summary(group).bits, found.bits);
            __syncwarp();
        });
    return rule;
}

DEVICE void draw(const Parameters& parameters) {
    const Team team = Team::join(parameters, shared().barrier);
    const Row row = Row::of(parameters, team.row);
    wait_for_previous_kernel();
    allow_next_kernel();
    const Rule rule = summarize(parameters, team, row);
    if (!team.leads()) return;
    team.collect();

    Block block;
    Key high = 0, low = ~Key(0);
    for_own_groups(row, [&](u32 group, Summary known) {
        high = larger(high, most_of(group, known.largest));
        if (least_of(group, known.largest) >= lowest_key()) low = smaller(low, least_of(group, known.largest));
    });
    const Pair ends = block.max({high, ~low});
    high = ends.first, low = ~ends.second;
    const f32 best = score_of(high);

    const auto finish = [&](bool is_chosen, u32 token) {
        if (is_chosen) store_token(parameters, team.row, token < row.tokens ? token : 0);
    };
    if (rule.top_k == 1 || best == infinity() || best < (ARE_LOGITS ? -LARGEST_FLOAT : TINY))
        return finish(threadIdx.x == 0, high >= lowest_key() && warp_index() == 0 ? row.first_with_score(high) : 0);
    if (rule.is_joint && rule.has_top_p()) {
        const u64 mass = block.sum({own_mass(row, rule, best)}).first;
        if (threadIdx.x == 0) shared().whole_mass = mass;
    }
    Candidates candidates = {lowest_key(), 0};
    if (rule.top_k != 0) candidates = find_top_k(block, row, rule, low, high);
    if (!rule.sorts()) return finish(threadIdx.x == 0, draw_by_rejection(block, row, rule, best, candidates.floor));
    const Key key = sort_candidates(candidates.count, rule.top_k);
    finish(is_drawn(block, rule, key, best), token_of(key));
}
