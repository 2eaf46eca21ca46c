// Weighing a row again, from a floor up. The leader asks, and each block of the team reads its own share.
#pragma once
#include "ptx/small_copies.cuh"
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

// This lane's points at or above the floor. Ids matter only in the floor's own group.
DEVICE u32 points_from(const Rule& rule, u32 group, const Quarter& quarter, f32 reference, Key floor) {
    const u32 last = token_of(floor);
    const f32 least = score_of(floor + (Key(group > last / GROUP) << 32));
    u32 points = 0;
    UNROLL for (u32 index = 0; index < Quarter::COUNT; ++index)
        points += rule.points(quarter[index] >= least ? quarter[index] : -infinity(), reference);
    if (group == last / GROUP) {
        quarter.for_each_where(
            group, [&](f32 score) { return score == least; },
            [&](u32 token) {
                if (token > last) points -= rule.points(least, reference);
            });
    }
    return points;
}

DEVICE void reweigh_share(const Team& team, Block& block, const Row& row, Span share, const Rule& rule,
                          Request request) {
    // Of a large batch, L2 has kept little.
    constexpr u32 AHEAD = 4 * Row::QUADS;
    __syncwarp();
    team.meet();
    const u32 count = list_groups(block, row, share, request.floor);
    u32 fetched = threadIdx.x / QUAD + Config::REREAD_DEPTH * Row::QUADS;
    const auto group_at = [&](u32 index) {
        NO_UNROLL for (; fetched < smaller(count, index + AHEAD); fetched += Row::QUADS) {
            const u32 token = listed(row, fetched) * GROUP + threadIdx.x % QUAD * Quarter::COUNT;
            if (token < row.tokens) prefetch_to_l2(row.address + token * row.step);
        }
        return u32(listed(row, index));
    };
    u64 mass = 0;
    row.walk<Config::REREAD_DEPTH>(
        count, group_at, [] {},
        [&](u32 group, const Quarter& quarter) {
            const bool is_real = group != Row::NO_GROUP;
            const f32 largest = is_real ? summary(group).largest : 0;
            const u32 points = quad_sum(points_from(rule, group, quarter, reference_for(largest), request.floor));
            if (is_real && threadIdx.x % QUAD == 0) {
                mass += rule.mass_of_points(points, largest, request.best);
                if (request.narrows) summary(group).points = points;
            }
            __syncwarp();
        });
    if (request.narrows) {
        __syncthreads();
        for_own_groups(share, [&](u32 group, Summary known) {
            if (most_of(group, known.largest) < request.floor) known.points = 0;
            team.report(summary(group).bits, known.bits);
        });
    } else {
        mass = warp_sum(mass);
        if (lane_index() == 0) team.report(shared().warp_masses[team.rank * WARPS + threadIdx.x / WARP_SIZE], mass);
    }
    __syncwarp();
}

// The leader's side. Unless the request narrows, it returns the mass.
DEVICE u64 reweigh(Team& team, Block& block, const Row& row, Span share, const Rule& rule, Request request) {
    request.send(team);
    reweigh_share(team, block, row, share, rule, request);
    team.receive(request.narrows ? row.groups() - share.count : (team.size - 1) * WARPS);
    if (request.narrows) return 0;
    return block.sum({threadIdx.x < team.size * WARPS ? shared().warp_masses[threadIdx.x] : 0}).first;
}

// The other blocks' side.
DEVICE void help(Team& team, const Row& row, Span share, const Rule& rule) {
    Block block;
    while (true) {
        const Request request = Request::receive(team);
        if (request.dismisses()) return;
        reweigh_share(team, block, row, share, rule, request);
    }
}
