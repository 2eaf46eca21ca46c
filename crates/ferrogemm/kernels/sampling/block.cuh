// The shared memory of the block that draws, and exchanges among all its threads.
#pragma once
#include "common/warp_scan.cuh"
#include "sampling/row.cuh"

// What is known of a group.
union Summary {
    struct {
        f32 largest;
        u32 points;
    };
    u64 bits;
};

// A summary for each group follows this, and then room for a list of groups.
struct alignas(16) Shared {
    union {
        Key candidates[Config::MOST_CANDIDATES];
        u64 warp_masses[Config::LARGEST_TEAM * WARPS];
        u64 request[2];
    };
    union {
        u32 histogram[THREADS];
        Key sorted[Config::MOST_SORTED];
    };
    u64 slots[2][WARPS][2];
    u64 barrier, seed, counter;
    // The row's, if top-p refers to that.
    u64 whole_mass;
    u32 candidate_count;
};
static_assert(sizeof(Shared) == Config::FIXED_BYTES && sizeof(Summary) + sizeof(u16) == Config::GROUP_BYTES);

DEVICE Shared& shared() {
    extern __shared__ __align__(16) u8 sampler_memory[];
    return *reinterpret_cast<Shared*>(sampler_memory);
}

DEVICE Summary& summary(u32 group) { return reinterpret_cast<Summary*>(&shared() + 1)[group]; }
DEVICE u16& listed(const Row& row, u32 index) { return reinterpret_cast<u16*>(&summary(row.groups()))[index]; }

DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }

// Three reductions side by side are quicker than five rounds of shuffles.
DEVICE u64 warp_sum(u64 value) {
    constexpr u32 BITS = 22, MASK = (1 << BITS) - 1;
    return warp_sum(u32(value) & MASK) + (u64(warp_sum(u32(value >> BITS) & MASK)) << BITS)
           + (u64(warp_sum(u32(value >> 2 * BITS))) << 2 * BITS);
}

struct Pair { u64 first, second; };

// The sums of the threads before this one, up to and with it, and of all.
template <class T> struct Sums {
    T before, through, total;

    DEVICE bool spans(T target) const { return before <= target && target < through; }
};

// Each exchange is one barrier, since they take two sets of slots in turn.
class Block {
    u32 turn = 0;

    // Lane i gets what the `speaker` of warp i had, and further lanes zeros.
    DEVICE Pair exchange(bool speaker, Pair own) {
        turn ^= 1;
        u64(&slots)[WARPS][2] = shared().slots[turn];
        if (speaker) slots[threadIdx.x / WARP_SIZE][0] = own.first, slots[threadIdx.x / WARP_SIZE][1] = own.second;
        __syncthreads();
        Pair heard = {};
        if (lane_index() < WARPS) heard = {slots[lane_index()][0], slots[lane_index()][1]};
        return heard;
    }

public:
    DEVICE Pair sum(Pair own) {
        const Pair heard = exchange(lane_index() == 0, {warp_sum(own.first), warp_sum(own.second)});
        return {warp_sum(heard.first), warp_sum(heard.second)};
    }

    DEVICE Pair max(Pair own) {
        const Pair heard = exchange(lane_index() == 0, {warp_max(own.first), warp_max(own.second)});
        return {warp_max(heard.first), warp_max(heard.second)};
    }

    template <class T> DEVICE Sums<T> scan(T own) {
        const T in_warp = running_sum(own), heard = exchange(lane_index() == WARP_SIZE - 1, {in_warp}).first;
        const T through = in_warp + warp_sum(lane_index() < threadIdx.x / WARP_SIZE ? heard : T(0));
        return {through - own, through, warp_sum(heard)};
    }

    // From the one thread that is the `speaker`.
    DEVICE Pair broadcast(bool speaker, Pair own) {
        turn ^= 1;
        u64(&slot)[2] = shared().slots[turn][0];
        if (speaker) slot[0] = own.first, slot[1] = own.second;
        __syncthreads();
        return {slot[0], slot[1]};
    }
};
