// The shared memory of the block that draws, and exchanges among all its threads.
#pragma once
#include "common/warp_scan.cuh"
#include "sampling/philox.cuh"
#include "sampling/team.cuh"

constexpr u32 ATTEMPTS = Config::ATTEMPTS;

// What is known of a group.
union Summary {
    struct {
        f32 largest;
        u32 points;
    };
    u64 bits;
};

// A summary for each group follows this, and then room for each warp to list its groups.
struct alignas(16) Shared {
    union {
        Key candidates[Config::MOST_CANDIDATES];
        // The mass of each thread's groups, and of those before it in its warp.
        u64 running_masses[THREADS];
        u64 request[2];
    };
    union {
        u32 histogram[THREADS];
        Key sorted[Config::MOST_SORTED];
    };
    u64 slots[2][WARPS];
    Team::WarpWords warp_words;
    // For this round of attempts.
    Fractions random[ATTEMPTS];
    Key proposals[ATTEMPTS];
    u64 proposed_mass, nucleus;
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

DEVICE u16& listed(const Row& row, u32 index) {
    return reinterpret_cast<u16*>(&summary(row.groups()))[Span{}.group_of_warp(index)];
}

// The last warp calls this. It has stored the state.
DEVICE void prepare_random(u32 first_attempt) {
    __syncwarp();
    if (lane_index() < ATTEMPTS)
        shared().random[lane_index()] = random_fractions(shared().seed, shared().counter, first_attempt + lane_index());
    __syncwarp();
}

DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }

// Three reductions side by side are quicker than five rounds of shuffles.
DEVICE u64 warp_sum(u64 value) {
    constexpr u32 BITS = 22, MASK = (1 << BITS) - 1;
    return warp_sum(u32(value) & MASK) + (u64(warp_sum(u32(value >> BITS) & MASK)) << BITS)
           + (u64(warp_sum(u32(value >> 2 * BITS))) << 2 * BITS);
}

// The sums of the threads before this one, up to and with it, and of all.
template <class T> struct Sums {
    T before, through, total;

    DEVICE bool spans(T target) const { return before <= target && target < through; }
};

// Each exchange is one barrier, since they take two sets of slots in turn.
class Block {
    u32 turn = 0;

public:
    // Lane i gets what the `speaker` of warp i had, and further lanes zeros.
    DEVICE u64 exchange(bool speaker, u64 own) {
        turn ^= 1;
        if (speaker) shared().slots[turn][threadIdx.x / WARP_SIZE] = own;
        __syncthreads();
        return lane_index() < WARPS ? shared().slots[turn][lane_index()] : 0;
    }

    template <class T> DEVICE Sums<T> scan(T own) {
        const T in_warp = running_sum(own), heard = exchange(lane_index() == WARP_SIZE - 1, in_warp);
        const T through = in_warp + warp_sum(lane_index() < threadIdx.x / WARP_SIZE ? heard : T(0));
        return {through - own, through, warp_sum(heard)};
    }

    // From the one thread that is the `speaker`.
    DEVICE u64 broadcast(bool speaker, u64 own) {
        turn ^= 1;
        if (speaker) shared().slots[turn][0] = own;
        __syncthreads();
        return shared().slots[turn][0];
    }
};
