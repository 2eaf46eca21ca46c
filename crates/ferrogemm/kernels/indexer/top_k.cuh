// The positions of a row's k largest logits, in ascending order. One block takes one row: it finds the k-th
// largest value digit by digit (radix select), then lists what lies above it and the earliest ties.
#pragma once
#include "common/warp_scan.cuh"
#include "indexer/keys.cuh"
#include "ptx/dependent_launch.cuh"

constexpr u32 WARPS = 32, THREADS = WARPS * WARP_SIZE;
constexpr u32 DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
// The positions that a warp can shortlist.
constexpr u32 LIST_SIZE = 288;
static_assert(BINS == 2 * THREADS);

// Ordered as the logits are. Adding zero makes the two zeros one, and every NaN the largest rank.
DEVICE u32 rank_of(f32 logit) {
    u32 bits = __float_as_uint(__fadd_rn(logit, 0.0f));
    return bits ^ (u32(i32(bits) >> 31) | 0x80000000);
}

DEVICE f32 logit_of(u32 rank) { return __uint_as_float(rank >> 31 ? rank ^ 0x80000000 : ~rank); }

// A warp's part of the row: consecutive positions, or those in an ascending list.
struct Part {
    static constexpr u32 BATCH = 4;
    const f32* logits;
    u32 begin, end;
    const u32* list = nullptr;

    // All lanes call `visit` together. Those past the end get rank zero, which no logit has.
    DEVICE void for_each(auto visit) const {
        NO_UNROLL for (u32 first = begin + lane_index(); first - lane_index() < end; first += BATCH * WARP_SIZE) {
            u32 positions[BATCH];
            f32 values[BATCH];
            UNROLL for (u32 i = 0; i < BATCH; ++i) {
                u32 index = smaller(first + i * WARP_SIZE, end - 1);
                positions[i] = list ? list[index] : index;
                values[i] = logits[positions[i]];
            }
            UNROLL for (u32 i = 0; i < BATCH; ++i)
                visit(positions[i], first + i * WARP_SIZE < end ? rank_of(values[i]) : 0);
        }
    }
};

// The sum of `value` over the first `count` warps. `slots` is free again after the next barrier.
DEVICE u32 sum_of_warps(u32 value, u32 (&slots)[WARPS], u32 warp, u32 count) {
    if (lane_index() == 0) slots[warp] = value;
    __syncthreads();
    return __reduce_add_sync(ALL_LANES, lane_index() < count ? slots[lane_index()] : 0);
}

// Ranks above `high` are all chosen, and so are the first `wanted` of the `ties` from `low` to `high`.
struct Cut { u32 low, high, wanted, ties; };

// Stops early, with a wider cut, once only `spare_bits` of a rank are open.
DEVICE Cut find_cut(const Part& part, u32 k, u32 spare_bits, u32 warp) {
    __shared__ u32 counts[BINS], slots[WARPS];
    __shared__ Cut narrowed;
    Cut cut{0, 0xffffffff, k, k + 1};
    NO_UNROLL for (u32 open_bits = 32; open_bits > spare_bits && cut.ties > cut.wanted;) {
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
        u32 above = sum_of_warps(from_last_lane(through), slots, warp, warp) + through - both;
        if (above < cut.wanted && cut.wanted <= above + both) {
            bool is_second = above + first < cut.wanted;
            u32 high = cut.high - ((bin + is_second) << open_bits);
            narrowed = {high - ((1u << open_bits) - 1), high, cut.wanted - above - (is_second ? first : 0),
                        is_second ? both - first : first};
        }
        __syncthreads();
        cut = narrowed;
    }
    return cut;
}

// Counts the logits that are not below `floor`, and lists their positions as long as they all fit.
DEVICE u32 list_from(const Part& part, f32 floor, u32 (&list)[LIST_SIZE]) {
    constexpr u32 VECTORS = 4, STEP = 4 * WARP_SIZE;
    u32 count = 0;
    NO_UNROLL for (u32 first = part.begin + 4 * lane_index(); first - 4 * lane_index() < part.end;
                   first += VECTORS * STEP) {
        // A bit for each logit, and a byte for each vector's count, so that one scan serves all four.
        u32 kept[VECTORS], counts = 0;
        UNROLL for (u32 i = 0; i < VECTORS; ++i) {
            float4 x = *reinterpret_cast<const float4*>(part.logits + smaller(first + i * STEP, (part.end - 1) & ~3));
            u32 below = (x.x < floor) | (x.y < floor) << 1 | (x.z < floor) << 2 | (x.w < floor) << 3;
            kept[i] = ~below & ((1 << clamp(i32(part.end - first - i * STEP), 0, 4)) - 1);
            counts += __popc(kept[i]) << 8 * i;
        }
        u32 through = running_sum(counts), totals = from_last_lane(through);
        UNROLL for (u32 i = 0; i < VECTORS; ++i) {
            u32 slot = count + ((through - counts) >> 8 * i & 0xff);
            count += totals >> 8 * i & 0xff;
            u32 stored = count <= LIST_SIZE ? kept[i] : 0;
            UNROLL for (u32 bit = 0; bit < 4; ++bit)
                if (stored >> bit & 1) list[slot++] = first + i * STEP + bit;
        }
    }
    __syncwarp();
    return count;
}

// Spares a long row most of its passes: a sample gives a floor that somewhat more than k logits should
// reach, and only those go on. If fewer reach it, or too many in one warp, the whole part goes on.
DEVICE Part shortlist(const Part& part, u32 length, u32 k, u32 warp) {
    // The sample is evenly spaced sectors.
    constexpr u32 WARP_SAMPLES = 128, SAMPLES = WARPS * WARP_SAMPLES, SECTOR = 8;
    __shared__ u32 lists[WARPS][LIST_SIZE], slots[WARPS];
    if (length <= WARPS * LIST_SIZE || k > WARPS * LIST_SIZE / 2) return part;
    f32 expected = __fdividef(f32(k) * SAMPLES, length);
    u32 sampled_k = 1.25f * expected + 3 * expected * rsqrtf(expected) + 4;

    auto& list = lists[warp];
    UNROLL for (u32 first = 0; first < WARP_SAMPLES; first += WARP_SIZE) {
        u32 index = first + lane_index(), sector = (warp * WARP_SAMPLES + index) / SECTOR;
        list[index] = u32(u64(sector) * (length / SECTOR) / (SAMPLES / SECTOR)) * SECTOR + index % SECTOR;
    }
    __syncwarp();
    Cut cut = find_cut({part.logits, 0, WARP_SAMPLES, list}, sampled_k, 32 - 2 * DIGIT_BITS, warp);

    u32 count = list_from(part, logit_of(cut.low), list);
    bool is_enough = sum_of_warps(count, slots, warp, WARPS) >= k;
    return is_enough && count <= LIST_SIZE ? Part{part.logits, 0, count, list} : part;
}

// Each row of the logits starts at a multiple of 16 bytes.
template <bool PAGED> DEVICE void indexer_top_k(const Parameters& parameters) {
    __shared__ u32 above_slots[WARPS], tie_slots[WARPS];
    u32 row = blockIdx.x, warp = warp_index(), k = parameters.k;
    wait_for_previous_kernel();
    Range range = range_of_row<PAGED>(parameters, row);
    u32 length = range.length;
    auto chosen = [&](u32 slot) -> i32& { return element<i32>(parameters.out, 0, row, slot); };
    auto index_of = [&](u32 position) -> i32 {
        if (!parameters.is_physical) return position;
        if constexpr (!PAGED) return range.start + position;
        Place place = place_of(parameters.pages, row / parameters.ranges.steps, position);
        return place.page * parameters.pages.list.size.value + place.offset;
    };

    if (length <= k) {
        for (u32 slot = threadIdx.x; slot < k; slot += THREADS) chosen(slot) = slot < length ? index_of(slot) : -1;
        return;
    }

    u32 share = round_up(ceil_div(length, WARPS), WARP_SIZE);
    Part part{&element<f32>(parameters.logits, 0, row, 0), warp * share, smaller((warp + 1) * share, length)};
    part = shortlist(part, length, k, warp);
    Cut cut = find_cut(part, k, 0, warp);
    allow_next_kernel();

    u32 above = 0, reached = 0;
    part.for_each([&](u32, u32 rank) {
        above += rank > cut.high;
        reached += rank >= cut.low;
    });
    u32 ties = sum_of_warps(__reduce_add_sync(ALL_LANES, reached - above), tie_slots, warp, warp);
    u32 next = sum_of_warps(__reduce_add_sync(ALL_LANES, above), above_slots, warp, warp) + smaller(ties, cut.wanted);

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
