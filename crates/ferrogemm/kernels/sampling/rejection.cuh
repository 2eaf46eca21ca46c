// Drawing among many tokens: propose one by mass, until top-p and min-p allow it.
#pragma once
#include "sampling/reweigh.cuh"

// The lane whose weight spans the target, when those of all lanes are laid end to end.
template <class T> DEVICE u32 lane_spanning(T through, T target) {
    return __popc(__ballot_sync(ALL_LANES, through <= target));
}

// A group by its mass, and then one of its tokens by its points. Every warp finds the same.
DEVICE Key propose(Block& block, const Row& row, const Rule& rule, f32 best, Key floor, Sums<u64> masses, u32 attempt) {
    const Fractions random = random_fractions(shared().seed, shared().counter, attempt);
    const u64 target = fraction_of(masses.total, random.first);
    const Pair run = block.broadcast(masses.spans(target), {threadIdx.x, target - masses.before});

    const u32 first = u32(run.first) * run_length(all_of(row));
    Summary known = {};
    if (lane_index() < run_length(all_of(row)) && first + lane_index() < row.groups())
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

// From the summaries alone: the least and the most mass that tokens before `key` can have.
DEVICE Pair bound_mass_before(Block& block, const Row& row, const Rule& rule, f32 best, Key key) {
    Pair bounds = {};
    for_own_groups(all_of(row), [&](u32 group, Summary known) {
        if (most_of(group, known.largest) <= key) return;
        const u32 of_best = ARE_LOGITS ? u32(UNIT) : rule.points(known.largest, reference_for(known.largest));
        if (least_of(group, known.largest) > key) bounds.first += rule.mass_of_points(of_best, known.largest, best);
        bounds.second += rule.mass_of_points(known.points, known.largest, best);
    });
    return block.sum(bounds);
}

enum class Verdict { Allowed, Rejected, Doubtful };

DEVICE Verdict judge(Block& block, const Row& row, const Rule& rule, f32 best, u64 nucleus, Key key) {
    if (!rule.passes_min_p(score_of(key), best)) return Verdict::Rejected;
    if (!rule.has_top_p()) return Verdict::Allowed;
    const Pair bounds = bound_mass_before(block, row, rule, best, key);
    return bounds.second < nucleus ? Verdict::Allowed : bounds.first < nucleus ? Verdict::Doubtful : Verdict::Rejected;
}

// `floor` is that of the top k. Whatever is allowed ranks before whatever was rejected, so narrowing the proposals
// keeps the draw exact. Both kinds of reweighing share one call, which is long.
DEVICE u32 draw_by_rejection(Team& team, Block& block, const Row& row, Span share, const Rule& rule, f32 best,
                             Key floor) {
    Key doubtful = 0, rejected = 0;
    u64 nucleus = 0;
    NO_UNROLL for (u32 attempt = 0;;) {
        if (rule.top_k != 0 || attempt > 0) {
            if (doubtful == 0 && attempt > 0) floor = rejected + 1;
            const Request request = {doubtful != 0 ? doubtful + 1 : floor, best, doubtful == 0};
            const u64 before = reweigh(team, block, row, share, rule, request);
            if (doubtful != 0) {
                if (before < nucleus) return token_of(doubtful);
                rejected = doubtful, doubtful = 0;
                if (attempt >= Config::PLAIN_ATTEMPTS) continue;
            }
        }
        const Sums<u64> masses = block.scan(own_mass(row, rule, best));
        // Only scores that change under the kernel leave no mass.
        if (masses.total == 0) return 0;
        if (attempt == 0) nucleus = rule.nucleus(rule.is_joint ? shared().whole_mass : masses.total);
        do {
            const Key key = propose(block, row, rule, best, floor, masses, attempt++);
            if (key <= rejected) continue;
            const Verdict verdict = judge(block, row, rule, best, nucleus, key);
            if (verdict == Verdict::Allowed) return token_of(key);
            if (verdict == Verdict::Doubtful) doubtful = key;
            else rejected = key;
        } while (doubtful == 0 && attempt < Config::PLAIN_ATTEMPTS);
    }
}
