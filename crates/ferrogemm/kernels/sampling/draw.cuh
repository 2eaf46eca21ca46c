// Draws a token from each row. A team reads the row once, and its leader goes on from the summaries of the groups.
#pragma once
#include "ptx/dependent_launch.cuh"
#include "sampling/rejection.cuh"
#include "sampling/team.cuh"
#include "sampling/top_k.cuh"

// Reports the summaries of the block's share. Each warp adds the codes of the highest and lowest that are allowed.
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
            shared().seed = seed, shared().counter = counter, shared().candidate_count = 0;
            element<u64>(parameters.state, 0, team.row, 1) = counter + 1;
        }
        __syncwarp();
        team.wait();
    };
    f32 highest = -infinity(), lowest = infinity();
    row.walk(share, meanwhile, [&](u32 group, const Quarter& quarter) {
        Summary found = {};
        found.largest = over_quad(quarter.largest(), [](f32 a, f32 b) { return fmaxf(a, b); });
        highest = fmaxf(highest, found.largest);
        if (found.largest >= LOWEST) lowest = fminf(lowest, found.largest);
        if (rule.weighs_all()) {
            UNROLL for (u32 index = 0; index < Quarter::COUNT; ++index)
                found.points += rule.points(quarter[index], reference_for(found.largest));
            found.points = quad_sum(found.points);
        }
        if (group != Row::NO_GROUP && threadIdx.x % QUAD == 0) team.report(summary(group).bits, found.bits);
        __syncwarp();
    });
    const u32 high = __reduce_max_sync(ALL_LANES, code_of(highest)),
              low = __reduce_min_sync(ALL_LANES, code_of(lowest));
    team.report_for_warp(shared().warp_words, u64(high) << 32 | low);
    return rule;
}

// The leader's part, once it has every report.
DEVICE void choose(const Parameters& parameters, Team& team, const Row& row, Span share, Rule rule) {
    u32 high_code = 0, low_code = ~0u;
    team.for_words(shared().warp_words, [&](u64 word) {
        high_code = larger(high_code, u32(word >> 32)), low_code = smaller(low_code, u32(word));
    });
    const Key high = Key(__reduce_max_sync(ALL_LANES, high_code)) << 32 | ~0u;
    const Key low = Key(__reduce_min_sync(ALL_LANES, low_code)) << 32;
    const f32 best = score_of(high);
    if (best == infinity() || best < (ARE_LOGITS ? LOWEST : TINY)) rule.top_k = 1;

    Block block;
    if (rule.top_k > 1 && rule.weighs_all()) {
        const u64 mass = warp_sum(block.exchange(lane_index() == 0, warp_sum(mass_of_run(row, rule, best))));
        if (threadIdx.x == 0) shared().whole_mass = mass;
    }
    const auto finish = [&](bool is_chosen, u32 token) {
        if (is_chosen) store_token(parameters, team.row, token < row.tokens ? token : 0);
    };
    Candidates candidates = {lowest_key(), 0};
    if (rule.top_k != 0) candidates = find_top_k(block, row, rule, low, high);
    if (!rule.sorts())
        return finish(threadIdx.x == 0, draw_by_rejection(team, block, row, share, rule, best, candidates.floor));
    const Key key = sort_candidates(candidates.count, rule.top_k);
    finish(rule.top_k == 1 ? threadIdx.x == 0 : is_drawn(block, rule, key, best), token_of(key));
}

DEVICE void draw(const Parameters& parameters) {
    Team team = Team::join(parameters, shared().barrier);
    const Row row = Row::of(parameters, team.row);
    const Span share = team.share(parameters, row.groups());
    wait_for_previous_kernel();
    allow_next_kernel();
    const Rule rule = summarize(parameters, team, row, share);
    if (team.leads()) {
        if (warp_index() == WARPS - 1) prepare_random(0);
        team.receive(row.groups() - share.count + team.warps_of_helpers());
        choose(parameters, team, row, share, rule);
        if (rule.may_reweigh()) Request{}.send(team);
    } else if (rule.may_reweigh()) {
        help(team, row, share, rule);
    }
}
