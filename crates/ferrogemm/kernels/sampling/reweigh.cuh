// Weighing a row again, from a floor up. The leader asks, and each block of the team reads its own share.
#pragma once
#include "sampling/groups.cuh"

struct Request {
    Key floor;
    f32 best;
    // The summaries forget all tokens below the floor. Otherwise they stay, and each warp reports its mass.
    u32 narrows;

    // No floor is zero.
    DEVICE bool dismisses() const { return floor == 0; }

    // The leader's threads call this.
    DEVICE void send(const Team& team) const {
        if (threadIdx.x == 0 || threadIdx.x >= team.size) return;
        team.send(threadIdx.x, shared().request[0], floor);
        team.send(threadIdx.x, shared().request[1], u64(narrows) << 32 | __float_as_uint(best));
    }

    static DEVICE Request receive(Team& team) {
        team.receive(2);
        return {shared().request[0], __uint_as_float(u32(shared().request[1])), u32(shared().request[1] >> 32)};
    }
};

// The tokens of the floor's group that have its score but come after it. A whole warp calls it.
DEVICE u32 count_ties_below(const Row& row, Key floor) {
    const u32 last = token_of(floor), token = last / GROUP * GROUP + lane_index();
    const auto is_tied = [&](u32 token) { return u32((row[token] == score_of(floor)) & (token > last)); };
    return warp_sum(is_tied(token) + is_tied(token + WARP_SIZE));
}

// The group's points at or above the floor. Ids matter only in the floor's own group.
DEVICE u32 points_from(const Rule& rule, u32 group, const Quarter& quarter, f32 reference, Key floor, u32 ties_below) {
    const u32 group_of_floor = token_of(floor) / GROUP;
    const f32 least = score_of(floor + (Key(group > group_of_floor) << 32));
    u32 points = 0;
    UNROLL for (u32 index = 0; index < Quarter::COUNT; ++index)
        points += rule.points(quarter[index] >= least ? quarter[index] : -infinity(), reference);
    points = quad_sum(points);
    if (group == group_of_floor) points -= ties_below * rule.points(least, reference);
    return points;
}

DEVICE void reweigh_share(const Team& team, const Row& row, Span share, const Rule& rule, Request request) {
    __syncwarp();
    team.arrive();
    const u32 count = list_groups(row, share, request.floor);
    u32 ties_below;
    const auto meanwhile = [&] { ties_below = count_ties_below(row, request.floor); };
    u64 mass = 0;
    walk_listed(row, count, meanwhile, [&](u32 group, const Quarter& quarter) {
        const bool is_real = group != Row::NO_GROUP;
        const f32 largest = is_real ? summary(group).largest : 0;
        const u32 points = points_from(rule, group, quarter, reference_for(largest), request.floor, ties_below);
        if (is_real && threadIdx.x % QUAD == 0) {
            mass += rule.mass_of_points(points, largest, request.best);
            if (request.narrows) summary(group).points = points;
        }
        __syncwarp();
    });
    __syncwarp();
    team.wait();
    if (!request.narrows) return team.report_for_warp(shared().warp_words, warp_sum(mass));
    const u32 own = share.count_of_warp();
    NO_UNROLL for (u32 index = lane_index(); index < own; index += WARP_SIZE) {
        const u32 group = share.group_of_warp(index);
        Summary known = {.bits = summary(group).bits};
        if (!may_reach(group, known.largest, request.floor)) known.points = 0;
        team.report(summary(group).bits, known.bits);
    }
    __syncwarp();
}

// The leader's side. Unless the request narrows, it returns the mass.
DEVICE u64 reweigh(Team& team, const Row& row, Span share, const Rule& rule, Request request) {
    request.send(team);
    reweigh_share(team, row, share, rule, request);
    team.receive(request.narrows ? row.groups() - share.count : team.warps_of_helpers());
    u64 mass = 0;
    team.for_words(shared().warp_words, [&](u64 word) { mass += word; });
    return warp_sum(mass);
}

// The other blocks' side.
DEVICE void help(Team& team, const Row& row, Span share, const Rule& rule) {
    while (true) {
        const Request request = Request::receive(team);
        if (request.dismisses()) return;
        reweigh_share(team, row, share, rule, request);
    }
}
