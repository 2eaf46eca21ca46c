// Draws a token from each row. A team reads the row once, and its leader goes on from the summaries of the groups.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "sampling/rejection.cuh"
#include "sampling/team.cuh"
#include "sampling/top_k.cuh"

DEVICE Rule summarize(const Parameters& parameters, const Team& team, const Row& row, Span share) {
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
        team.open();
    };
    row.walk<Config::DEPTH>(
        share.count, [&](u32 index) { return share.first + index; }, meanwhile,
        [&](u32 group, const Quarter& quarter) {
            Summary found = {};
            found.largest = over_quad(quarter.largest(), [](f32 a, f32 b) { return fmaxf(a, b); });
            if (rule.weighs_all()) {
                UNROLL for (u32 index = 0; index < Quarter::COUNT; ++index)
                    found.points += rule.points(quarter[index], reference_for(found.largest));
                found.points = quad_sum(found.points);
            }
            if (group != Row::NO_GROUP && threadIdx.x % QUAD == 0) team.report(summary(group).bits, found.bits);
            __syncwarp();
        });
    return rule;
}

// The leader's part, once it has every summary.
DEVICE void choose(const Parameters& parameters, Team& team, const Row& row, Span share, const Rule& rule) {
    Block block;
    Key high = 0, low = ~Key(0);
    for_own_groups(all_of(row), [&](u32 group, Summary known) {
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
    if (!rule.sorts())
        return finish(threadIdx.x == 0, draw_by_rejection(team, block, row, share, rule, best, candidates.floor));
    const Key key = sort_candidates(candidates.count, rule.top_k);
    finish(is_drawn(block, rule, key, best), token_of(key));
}

DEVICE void draw(const Parameters& parameters) {
    Team team = Team::join(parameters, shared().barrier);
    const Row row = Row::of(parameters, team.row);
    const Span share = team.share(parameters, row.groups());
    wait_for_previous_kernel();
    allow_next_kernel();
    const Rule rule = summarize(parameters, team, row, share);
    if (team.leads()) {
        team.receive(row.groups() - share.count);
        choose(parameters, team, row, share, rule);
        if (rule.may_reweigh()) Request{}.send(team);
    } else if (rule.may_reweigh()) {
        help(team, row, share, rule);
    }
}
