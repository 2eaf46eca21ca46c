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
        const u64 found =
            block.broadcast(bins.spans(wanted - 1), u64(bins.through) << 32 | bins.before << BITS | threadIdx.x);
        high -= found % THREADS << shift;
        low = high - smaller(high - low, (Key(1) << shift) - 1);
        if (u32(found >> 32) - wanted <= slack) return low;
        wanted -= u32(found) >> BITS;
    }
}

// The keys of the tokens in this warp's listed groups that reach the floor.
DEVICE void for_each_token(const Row& row, u32 groups, Key floor, auto visit) {
    walk_listed(
        row, groups, [] {},
        [&](u32 group, const Quarter& quarter) {
            u32 near = 0;
            UNROLL for (u32 index = 0; index < Quarter::COUNT; ++index)
                near |= u32(quarter[index] >= score_of(floor)) << index;
            // Registers cannot be indexed, so these few come from L1.
            NO_UNROLL for (; near != 0; near &= near - 1) {
                const u32 token = Quarter::token(group, __ffs(near) - 1);
                const Key key = key_of(row[token], token);
                if (key >= floor) visit(key);
            }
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
            for_each_group(row, [&](u32 group, Summary known) { visit(least_of(group, known.largest)); });
        });
    }
    NO_UNROLL for (bool is_exact = false;; is_exact = true) {
        const u32 groups = list_groups(row, {0, row.groups()}, floor);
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
        if (threadIdx.x == 0) shared().candidate_count = 0;
        __syncthreads();
    }
}

// Thread i gets the candidate with i before it, or zero past the top k.
DEVICE Key sort_candidates(u32 count, u32 top_k) {
    count = smaller(count, Config::MOST_CANDIDATES);
    // A quad ranks each.
    NO_UNROLL for (u32 first = warp_index() * QUADS; first < count; first += WARPS * QUADS) {
        const u32 place = first + lane_index() / QUAD;
        const Key own = shared().candidates[smaller(place, count - 1)];
        u32 before = 0;
#pragma unroll 4
        for (u32 other = threadIdx.x % QUAD; other < count; other += QUAD) before += shared().candidates[other] > own;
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
    const Sums<u64> sums = block.scan(mass);
    return sums.spans(fraction_of(sums.total, shared().random[0].first));
}
