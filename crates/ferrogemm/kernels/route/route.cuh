// The MoE router: chooses each token's experts. One warp takes one token, and lane i holds experts i, i + 32
// and so on. `ops/route/cpu.rs` follows the same rules.
#pragma once
#include "common/strided.cuh"
#include "common/warp_scan.cuh"
#include "ptx/convert.cuh"
#include "ptx/dependent_launch.cuh"

// Scores as integers in the same order, which one instruction compares across a warp.
struct Rank {
    static constexpr u32 EXCLUDED = 0, SIGN = 0x80000000, MINUS_INFINITY = 0xff800000;

    // NaN counts as minus infinity, and the two zeros are equal.
    static DEVICE u32 of(f32 score) {
        const u32 bits = score == score ? __float_as_uint(__fadd_rn(score, 0.0f)) : MINUS_INFINITY;
        return bits & SIGN ? ~bits : bits | SIGN;
    }

    static DEVICE f32 score(u32 rank) { return __uint_as_float(rank & SIGN ? rank ^ SIGN : ~rank); }
};

DEVICE f32 sigmoid(f32 logit) { return __frcp_rn(__fadd_rn(1.0f, expf(-logit))); }

// Above 20, softplus rounds to its argument, whose exponential may overflow.
DEVICE f32 sqrt_softplus(f32 logit) { return __fsqrt_rn(logit > 20 ? logit : log1pf(expf(logit))); }

DEVICE f32 warp_sum(f32 value) {
    UNROLL for (u32 distance = 1; distance < WARP_SIZE; distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <u32 PER_LANE> struct Candidates {
    u32 ranks[PER_LANE];

    static DEVICE u32 name(u32 i) { return i * WARP_SIZE + lane_index(); }

    // Removes the best and returns its name. The lowest name wins a tie.
    DEVICE u32 take_best() {
        u32 rank = ranks[0], own = name(0);
        UNROLL for (u32 i = 1; i < PER_LANE; ++i)
            if (ranks[i] > rank) rank = ranks[i], own = name(i);
        const u32 best = __reduce_min_sync(ALL_LANES, rank == __reduce_max_sync(ALL_LANES, rank) ? own : ~0u);
        UNROLL for (u32 i = 0; i < PER_LANE; ++i)
            if (name(i) == best) ranks[i] = Rank::EXCLUDED;
        return best;
    }

    // The sum of the `TOP_K` best scores among `size` names from `first`.
    template <u32 TOP_K> DEVICE f32 group_score(u32 first, u32 size) const {
        u32 best = Rank::EXCLUDED, second = Rank::EXCLUDED;
        UNROLL for (u32 i = 0; i < PER_LANE; ++i) {
            const u32 rank = name(i) - first < size ? ranks[i] : Rank::EXCLUDED;
            second = larger(second, smaller(best, rank));
            best = larger(best, rank);
        }
        const u32 top = __reduce_max_sync(ALL_LANES, best);
        if constexpr (TOP_K == 1) return Rank::score(top);
        const bool has_twin = __popc(__ballot_sync(ALL_LANES, best == top)) > 1;
        const u32 next = __reduce_max_sync(ALL_LANES, best == top && !has_twin ? second : best);
        return size == 1 ? Rank::score(top) : __fadd_rn(Rank::score(top), Rank::score(next));
    }

    template <u32 TOP_K> DEVICE void keep_best_groups(u32 groups, u32 size, u32 kept) {
        Candidates<1> by_group{{Rank::EXCLUDED}};
        _Pragma("unroll 4") for (u32 group = 0; group < groups; ++group) {
            const u32 rank = Rank::of(group_score<TOP_K>(group * size, size));
            if (lane_index() == group) by_group.ranks[0] = rank;
        }
        u32 kept_mask = 0;
        NO_UNROLL for (u32 turn = 0; turn < kept; ++turn)
            kept_mask |= 1u << by_group.take_best();
        UNROLL for (u32 i = 0; i < PER_LANE; ++i)
            if ((kept_mask >> name(i) / size % WARP_SIZE & 1) == 0) ranks[i] = Rank::EXCLUDED;
    }
};

// From a token's logits to its scores. Where logits are compared, a softmax is not yet divided by its sum, which
// renormalizing would cancel.
template <class Config> struct Scorer {
    using Experts = Candidates<Config::PER_LANE>;
    using Logits = f32[Config::PER_LANE];
    f32 largest = 0, factor = 1;

    DEVICE f32 operator()(f32 logit) const {
        if constexpr (Config::IS_SOFTMAX) return __fmul_rn(expf(logit - largest), factor);
        return Config::IS_SIGMOID ? sigmoid(logit) : sqrt_softplus(logit);
    }

    DEVICE f32 sum(const Logits& logits, u32 experts) const {
        f32 total = 0;
        UNROLL for (u32 i = 0; i < Config::PER_LANE; ++i)
            if (Experts::name(i) < experts) total += expf(logits[i] - largest);
        return warp_sum(total);
    }

    DEVICE void normalize(const Logits& logits, u32 experts) {
        f32 own = logits[0];
        UNROLL for (u32 i = 1; i < Config::PER_LANE; ++i)
            own = fmaxf(own, logits[i]);
        largest = Rank::score(__reduce_max_sync(ALL_LANES, Rank::of(own)));
        factor = __frcp_rn(sum(logits, experts));
    }
};

// Lane i gets the expert of slot i.
template <class Config> DEVICE u32 choose(const Parameters& parameters, Candidates<Config::PER_LANE>& candidates) {
    if constexpr (Config::GROUP_TOP_K > 0) {
        const u32 size = parameters.experts / parameters.groups;
        candidates.template keep_best_groups<Config::GROUP_TOP_K>(parameters.groups, size, parameters.kept_groups);
    }
    u32 chosen = 0;
    NO_UNROLL for (u32 slot = 0; slot < parameters.top_k; ++slot) {
        const u32 best = candidates.take_best();
        if (lane_index() == slot) chosen = best;
    }
    return chosen;
}

template <class Config> DEVICE void route(const Parameters& parameters) {
    using Experts = Candidates<Config::PER_LANE>;
    const u32 token = blockIdx.x * (Config::THREADS / WARP_SIZE) + warp_index(), experts = parameters.experts;
    auto logit_of = [&](u32 expert) {
        return to_f32(element<typename Config::Input>(parameters.logits, 0, token, expert));
    };
    wait_for_previous_kernel();
    allow_next_kernel();
    if (token >= parameters.tokens) return;

    f32 logits[Config::PER_LANE], biases[Config::PER_LANE] = {};
    UNROLL for (u32 i = 0; i < Config::PER_LANE; ++i) {
        const u32 expert = smaller(Experts::name(i), experts - 1);
        logits[i] = logit_of(expert);
        if constexpr (is_present<typename Config::Bias>)
            biases[i] = to_f32(element<typename Config::Bias>(parameters.bias, 0, 0, expert));
    }
    Scorer<Config> score_of;
    if constexpr (Config::IS_SOFTMAX && !Config::COMPARES_LOGITS) score_of.normalize(logits, experts);

    const bool has_slot = lane_index() < parameters.top_k;
    bool has_expert = has_slot;
    u32 chosen;
    if constexpr (is_present<typename Config::Chosen>) {
        const u32 slot = smaller(lane_index(), parameters.top_k - 1);
        const i64 id = element<typename Config::Chosen>(parameters.chosen, 0, token, slot);
        has_expert = has_slot && id >= 0 && id < experts;
        chosen = has_expert ? id : 0;
    } else {
        Experts candidates;
        UNROLL for (u32 i = 0; i < Config::PER_LANE; ++i) {
            const f32 key = Config::COMPARES_LOGITS ? logits[i] : __fadd_rn(score_of(logits[i]), biases[i]);
            candidates.ranks[i] = Experts::name(i) < experts ? Rank::of(key) : Rank::EXCLUDED;
        }
        chosen = choose<Config>(parameters, candidates);
    }

    constexpr bool IS_UNDIVIDED = Config::IS_SOFTMAX && Config::COMPARES_LOGITS;
    const f32 logit = logit_of(chosen);
    if constexpr (IS_UNDIVIDED) score_of.largest = from_lane(logit, 0);
    const f32 score = has_expert ? score_of(logit) : 0;
    f32 total = 1;
    if (parameters.renormalizes) {
        total = warp_sum(score) + 1e-20f;
    } else if constexpr (IS_UNDIVIDED) {
        total = score_of.sum(logits, experts);
    }
    if (has_slot) {
        element<typename Config::Id>(parameters.ids, 0, token, lane_index()) = has_expert ? i32(chosen) : -1;
        element<f32>(parameters.weights, 0, token, lane_index()) = score / total * parameters.scale;
    }
}
