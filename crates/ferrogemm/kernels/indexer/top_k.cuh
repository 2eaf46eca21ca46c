// The positions of a row's k largest logits, in ascending order. One block takes one row: it finds
// the k-th largest value digit by digit, then lists what lies above it and the earliest ties.
#pragma once
#include "common/warp_scan.cuh"
#include "indexer/keys.cuh"
#include "ptx/dependent_launch.cuh"

constexpr u32 WARPS = 32, THREADS = WARPS * WARP_SIZE;
constexpr u32 DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
static_assert(BINS == 2 * THREADS);

// Ordered as the logits are. Adding zero makes the two zeros one, and every NaN the largest rank.
DEVICE u32 rank_of(f32 logit) {
    u32 bits = __float_as_uint(__fadd_rn(logit, 0.0f));
    return bits ^ (u32(i32(bits) >> 31) | 0x80000000);
}

// A warp's consecutive part of the row.
struct Part {
    static constexpr u32 BATCH = 8;
    const f32* logits;
    u32 begin, end;

    // All lanes call `visit` together. Those past the end get rank zero, which no logit has.
    DEVICE void for_each(auto visit) const {
        NO_UNROLL for (u32 first = begin + lane_index(); first - lane_index() < end; first += BATCH * WARP_SIZE) {
            f32 values[BATCH];
            UNROLL for (u32 i = 0; i < BATCH; ++i) values[i] = logits[smaller(first + i * WARP_SIZE, end - 1)];
            UNROLL for (u32 i = 0; i < BATCH; ++i) {
                u32 position = first + i * WARP_SIZE;
                visit(position, position < end ? rank_of(values[i]) : 0);
            }
        }
    }
};

// The sum of `value` over the warps before this one. `slots` is free again after the next barrier.
DEVICE u32 sum_of_earlier_warps(u32 value, u32 (&slots)[WARPS], u32 warp) {
    if (lane_index() == 0) slots[warp] = value;
    __syncthreads();
    return __reduce_add_sync(ALL_LANES, lane_index() < warp ? slots[lane_index()] : 0);
}

// Ranks above `high` are all chosen, and so are the first `wanted` of the `ties` from `low` to `high`.
struct Cut { u32 low, high, wanted, ties; };

DEVICE Cut find_cut(const Part& part, u32 length, u32 k, u32 warp) {
    __shared__ u32 counts[BINS], slots[WARPS];
    __shared__ Cut narrowed;
    Cut cut{0, 0xffffffff, k, length};
    NO_UNROLL for (u32 open_bits = 32; open_bits > 0 && cut.ties > cut.wanted;) {
        open_bits -= smaller(open_bits, DIGIT_BITS);
        // Bins run from the largest digit down, and each thread owns two.
        u32 bin = 2 * threadIdx.x;
        counts[bin] = counts[bin + 1] = 0;
        __syncthreads();
        u32 span = cut.high - larger(cut.low, 1u);
        part.for_each([&](u32, u32 rank) {
            if (cut.high - rank <= span) atomicAdd(&counts[(cut.high - rank) >> open_bits], 1);
        });
        __syncthreads();
        u32 first = counts[bin], both = first + counts[bin + 1], through = running_sum(both);
        u32 above = sum_of_earlier_warps(from_last_lane(through), slots, warp) + through - both;
        if (above < cut.wanted && cut.wanted <= above + both) {
            bool is_second = above + first < cut.wanted;
            u32 high = cut.high - ((bin + is_second) << open_bits);
            narrowed = {high - ((1u << open_bits) - 1), high, cut.wanted - above - (is_second ? first : 0), is_second ? both - first : first};
        }
        __syncthreads();
        cut = narrowed;
    }
    return cut;
}

template <bool PAGED> DEVICE void indexer_top_k(const Parameters& parameters) {
    __shared__ u32 above_slots[WARPS], tie_slots[WARPS];
    u32 row = blockIdx.x, warp = warp_index(), k = parameters.k;
    wait_for_previous_kernel();
    Range range = range_of_row<PAGED>(parameters.ranges, row);
    u32 length = range.length;
    auto chosen = [&](u32 slot) -> i32& { return element<i32>(parameters.out, 0, row, slot); };
    auto index_of = [&](u32 position) -> i32 {
        if (!parameters.is_physical) return position;
        if constexpr (!PAGED) return range.start + position;
        Place place = place_of(parameters.pages, row / parameters.ranges.steps, position);
        return place.page * parameters.pages.size + place.offset;
    };

    if (length <= k) {
        for (u32 slot = threadIdx.x; slot < k; slot += THREADS) chosen(slot) = slot < length ? index_of(slot) : -1;
        return;
    }

    u32 share = round_up(ceil_div(length, WARPS), WARP_SIZE);
    Part part{&element<f32>(parameters.logits, 0, row, 0), warp * share, smaller((warp + 1) * share, length)};
    Cut cut = find_cut(part, length, k, warp);
    allow_next_kernel();

    u32 above = 0, reached = 0;
    part.for_each([&](u32, u32 rank) {
        above += rank > cut.high;
        reached += rank >= cut.low;
    });
    u32 ties = sum_of_earlier_warps(__reduce_add_sync(ALL_LANES, reached - above), tie_slots, warp);
    u32 next = sum_of_earlier_warps(__reduce_add_sync(ALL_LANES, above), above_slots, warp) + smaller(ties, cut.wanted);

    u32 earlier_lanes = (1u << lane_index()) - 1;
    auto list = [&](u32 position, bool is_chosen) {
        u32 lanes = __ballot_sync(ALL_LANES, is_chosen);
        if (is_chosen) chosen(next + __popc(lanes & earlier_lanes)) = position;
        next += __popc(lanes);
    };
    if (cut.ties == cut.wanted) {
        part.for_each([&](u32 position, u32 rank) { list(position, rank >= cut.low); });
    } else {
        part.for_each([&](u32 position, u32 rank) {
            bool is_tie = rank >= cut.low && rank <= cut.high;
            u32 lanes = __ballot_sync(ALL_LANES, is_tie);
            list(position, rank > cut.high || (is_tie && ties + __popc(lanes & earlier_lanes) < cut.wanted));
            ties += __popc(lanes);
        });
    }

    // Apart from the listing, where each look-up would hold up its warp.
    if (!parameters.is_physical) return;
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < k; slot += THREADS) chosen(slot) = index_of(chosen(slot));
}
