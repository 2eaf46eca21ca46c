// Top-k. The k best groups hold at least k tokens, so the k-th of them sets a floor that few others reach.
#pragma once
#include "sampling/groups.cuh"

// A radix selection among the keys from `low` to `high`, which `for_each` hands to its argument. Returns a floor that
// `wanted` of them reach and at most `slack` more, or the lowest key if there are too few.
DEVICE Key select_floor(Block& block, u32 wanted, u32 slack, Key low, Key high, auto for_each) {
    constexpr u32 BITS = 9;
    static_assert(THREADS == 1 << BITS);
    while (true) {
        const u32 shift = larger(64 - __clzll(high - low), i32(BITS)) - BITS;
        shared().histogram[threadIdx.x] = 0;
        __syncthreads();
        for_each([&](Key key) {
            if (low <= key && key <= high) atomicAdd(&shared().histogram[u32((high - key) >> shift)], 1);
        });
        __syncthreads();
        const Sums<u32> bins = block.scan(shared().histogram[threadIdx.x]);
        if (bins.total < wanted) return lowest_key();
        const Pair found =
            block.broadcast(bins.spans(wanted - 1), {threadIdx.x, u64(bins.through) << 32 | bins.before});
        high -= found.first << shift;
        low = high - smaller(high - low, (Key(1) << shift) - 1);
        if (u32(found.second >> 32) - wanted <= slack) return low;
        wanted -= u32(found.second);
    }
}

// The keys of the listed groups' tokens that reach the floor.
DEVICE void for_each_token(const Row& row, u32 groups, Key floor, auto visit) {
    row.walk<1>(
        groups, [&](u32 index) { return u32(listed(row, index)); }, [] {},
        [&](u32 group, const Quarter& quarter) {
            // Registers cannot be indexed, so these few scores come from L1.
            quarter.for_each_where(
                group, [&](f32 score) { return score >= score_of(floor); },
                [&](u32 token) {
                    const Key key = key_of(row[token], token);
                    if (key >= floor) visit(key);
                });
            __syncwarp();
        });
}

// Tokens that include the top k.
struct Candidates {
    Key floor;
    // They are in shared memory, in any order, if they fit.
    u32 count;
};

// `low` and `high` bound the groups' keys. Gives either few enough to sort, or exactly the top k.
DEVICE Candidates find_top_k(Block& block, const Row& row, const Rule& rule, Key low, Key high) {
    Key floor = lowest_key();
    if (rule.top_k <= row.groups()) {
        floor = select_floor(block, rule.top_k, rule.top_k / 2 + 16, low, high, [&](auto visit) {
            for_own_groups(all_of(row), [&](u32 group, Summary known) { visit(least_of(group, known.largest)); });
        });
    }
    NO_UNROLL for (bool is_exact = false;; is_exact = true) {
        if (threadIdx.x == 0) shared().candidate_count = 0;
        const u32 groups = list_groups(block, row, all_of(row), floor);
        for_each_token(row, groups, floor, [](Key key) {
            const u32 place = atomicAdd(&shared().candidate_count, 1);
            if (place < Config::MOST_CANDIDATES) shared().candidates[place] = key;
        });
        __syncthreads();
        const u32 count = shared().candidate_count;
        if (is_exact || (rule.sorts() && count <= 2 * Config::MOST_SORTED)) return {floor, count};
        floor = select_floor(block, rule.top_k, 0, floor, high, [&](auto visit) {
            if (count > Config::MOST_CANDIDATES) return for_each_token(row, groups, floor, visit);
            NO_UNROLL for (u32 place = threadIdx.x; place < count; place += THREADS)
                visit(shared().candidates[place]);
        });
        if (!rule.sorts()) return {floor, rule.top_k};
    }
}

// Thread i gets the candidate with i before it, or zero past the top k.
DEVICE Key sort_candidates(u32 count, u32 top_k) {
    count = smaller(count, Config::MOST_CANDIDATES);
    // A quad ranks each.
    NO_UNROLL for (u32 first = warp_index() * (WARP_SIZE / QUAD); first < count; first += Row::QUADS) {
        const u32 place = first + lane_index() / QUAD;
        const Key own = shared().candidates[smaller(place, count - 1)];
        u32 before = 0;
        _Pragma("unroll 4") for (u32 other = threadIdx.x % QUAD; other < count; other += QUAD) before +=
            shared().candidates[other] > own;
        before = quad_sum(before);
        if (threadIdx.x % QUAD == 0 && place < count && before < top_k) shared().sorted[before] = own;
    }
    __syncthreads();
    return threadIdx.x < smaller(count, top_k) ? shared().sorted[threadIdx.x] : 0;
}

// Whether this thread's sorted `key` is the one drawn.
DEVICE bool is_drawn(Block& block, const Rule& rule, Key key, f32 best) {
    u64 mass = key != 0 ? rule.mass_of_token(score_of(key), best) : 0;
    if (rule.has_top_p()) {
        const Sums<u64> sums = block.scan(mass);
        if (sums.before >= rule.nucleus(rule.is_joint ? shared().whole_mass : sums.total)) mass = 0;
    }
    if (!rule.passes_min_p(score_of(key), best)) mass = 0;
    const u64 fraction = random_fractions(shared().seed, shared().counter, 0).first;
    const Sums<u64> sums = block.scan(mass);
    return sums.spans(fraction_of(sums.total, fraction));
}
