// Drawing among many tokens: propose some by mass, and take the first that top-p and min-p allow.
#pragma once
#include "sampling/reweigh.cuh"

// The lane whose weight spans the target, when those of all lanes are laid end to end. The target becomes
// relative to that weight.
template <class T> DEVICE u32 lane_spanning(T through, T& target) {
    const u32 lane = __popc(__ballot_sync(ALL_LANES, through <= target));
    const T before = from_lane(through, lane - 1);
    if (lane > 0) target -= before;
    return lane;
}

// One warp picks a group by its mass, and then one of its tokens by its points. Lane i has the mass of the
// block's warps up to i.
DEVICE Key propose(const Row& row, const Rule& rule, f32 best, Key floor, u64 through_warp, Fractions random) {
    u64 target = fraction_of(from_last_lane(through_warp), random.first);
    const u32 first_thread = lane_spanning(through_warp, target) % WARPS * WARP_SIZE;
    const u32 thread = first_thread + lane_spanning(shared().running_masses[first_thread + lane_index()], target);

    const u32 first = thread * run_length(row);
    Summary known = {};
    if (lane_index() < run_length(row) && first + lane_index() < row.groups())
        known.bits = summary(first + lane_index()).bits;
    const u64 mass = known.points != 0 ? rule.mass_of_points(known.points, known.largest, best) : 0;
    const u32 in_run = lane_spanning(running_sum(mass), target);

    const u32 token = (first + in_run) * GROUP + 2 * lane_index();
    const f32 reference = reference_for(from_lane(known.largest, in_run)), scores[2] = {row[token], row[token + 1]};
    u32 points[2];
    UNROLL for (u32 index = 0; index < 2; ++index)
        points[index] = reaches(scores[index], token + index, floor) ? rule.points(scores[index], reference) : 0;
    const u32 through = running_sum(points[0] + points[1]);
    u32 point = fraction_of(from_last_lane(through), random.second);
    const Key key = point < through - points[1] ? key_of(scores[0], token) : key_of(scores[1], token + 1);
    return from_lane(key, lane_spanning(through, point));
}

// Leaves a round's proposals in shared memory, with the mass that they came from. The first round also
// sets the nucleus.
DEVICE void propose_round(Block& block, const Row& row, const Rule& rule, f32 best, Key floor, bool is_first) {
    const u64 running = running_sum(mass_of_run(row, rule, best));
    shared().running_masses[threadIdx.x] = running;
    const u64 of_warp = block.exchange(lane_index() == WARP_SIZE - 1, running);
    const u32 warp = warp_index();
    if (warp < (rule.may_reject() ? ATTEMPTS : 1)) {
        const Key key = propose(row, rule, best, floor, running_sum(of_warp), shared().random[warp]);
        if (lane_index() == 0) shared().proposals[warp] = key;
    } else if (warp == WARPS - 1) {
        const u64 mass = warp_sum(of_warp);
        if (lane_index() == 0) {
            shared().proposed_mass = mass;
            if (is_first)
                shared().nucleus = rule.nucleus(rule.is_joint && rule.top_k != 0 ? shared().whole_mass : mass);
        }
    }
    __syncthreads();
}

enum class Verdict { Allowed, Rejected, Doubtful };

// Bounds the mass before a token of this score, from the summaries alone. A margin covers the rough arithmetic,
// so a verdict is always what reweighing would find.
DEVICE Verdict judge(Block& block, const Row& row, const Rule& rule, f32 best, f32 score) {
    constexpr f32 WHOLE = 0x1p30f, MARGIN = 2e-5f * WHOLE;
    f32 least = 0, most = 0;
    for_each_group(row, [&](u32, Summary known) {
        const f32 each = rule.rough_mass_of_point(known.largest, best);
        const f32 of_best = ARE_LOGITS ? UNIT : rule.weight(known.largest, reference_for(known.largest)) - 1;
        if (known.largest > score) least += of_best * each;
        if (known.largest >= score) most += f32(known.points) * each;
    });
    const f32 factor = __fdividef(WHOLE, f32(shared().proposed_mass)), limit = f32(shared().nucleus) * factor;
    const u64 own = u64(warp_sum(__float2uint_rn(most * factor))) << 32 | warp_sum(__float2uint_rn(least * factor));
    const u64 of_warp = block.exchange(lane_index() == 0, own);
    const f32 itself = rule.weight(score, reference_for(best)) * 0x1p18f * factor;
    if (f32(warp_sum(u32(of_warp >> 32))) - itself + MARGIN < limit) return Verdict::Allowed;
    return f32(warp_sum(u32(of_warp))) - MARGIN > limit ? Verdict::Rejected : Verdict::Doubtful;
}

// `floor` is that of the top k. Whatever is allowed ranks before whatever was rejected, so narrowing the proposals
// keeps the draw exact. Both kinds of reweighing share one call, which is long.
DEVICE u32 draw_by_rejection(Team& team, Block& block, const Row& row, Span share, const Rule& rule, f32 best,
                             Key floor) {
    Key rejected = floor - 1;
    bool is_doubtful = false;
    NO_UNROLL for (u32 attempts = 0;;) {
        const auto last = [&] { return shared().proposals[(attempts - 1) % ATTEMPTS]; };
        u64 before = 0;
        if (rule.top_k != 0 || attempts > 0)
            before = reweigh(team, row, share, rule, {(is_doubtful ? last() : rejected) + 1, best, !is_doubtful});
        bool has_proposal = attempts % ATTEMPTS != 0;
        if (is_doubtful) {
            if (before < shared().nucleus) return token_of(last());
            rejected = last(), is_doubtful = false;
        } else {
            propose_round(block, row, rule, best, rejected + 1, attempts == 0);
            // Only scores that change under the kernel leave no mass, or need so many rounds.
            if (shared().proposed_mass == 0 || attempts / ATTEMPTS == row.tokens) return 0;
            has_proposal = true;
        }
        NO_UNROLL for (; has_proposal && !is_doubtful; has_proposal = attempts % ATTEMPTS != 0) {
            const Key key = shared().proposals[attempts++ % ATTEMPTS];
            if (key <= rejected) continue;
            Verdict verdict = rule.passes_min_p(score_of(key), best) ? Verdict::Allowed : Verdict::Rejected;
            if (verdict == Verdict::Allowed && rule.has_top_p()) verdict = judge(block, row, rule, best, score_of(key));
            if (verdict == Verdict::Allowed) return token_of(key);
            if (verdict == Verdict::Rejected) rejected = key;
            is_doubtful = verdict == Verdict::Doubtful;
        }
        if (!is_doubtful && warp_index() == WARPS - 1) prepare_random(attempts);
    }
}
