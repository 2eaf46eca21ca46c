// The blocks that share a row: a cluster, or one alone. Each reads a run of groups, and reports to the first.
#pragma once
#include "ptx/shared.cuh"

struct Team {
    static constexpr bool HAS_CLUSTERS = FERROGEMM_ARCH >= 900;
    u32 size, rank, row;
    // Counts the bytes that the leader has from the others.
    Barrier inbox;

    // Touches no global memory.
    static DEVICE Team join(const Parameters& parameters, u64& barrier) {
        const u32 shift = HAS_CLUSTERS ? parameters.team_shift : 0, size = 1 << shift;
        const Team team = {size, blockIdx.x & (size - 1), blockIdx.x >> shift, {address_of(barrier)}};
        if constexpr (HAS_CLUSTERS) {
            if (size > 1) {
                if (threadIdx.x == 0) team.inbox.init(1), publish_barriers();
                __syncthreads();
                arrive_at_cluster();
            }
        }
        return team;
    }

    DEVICE bool leads() const { return rank == 0; }

    // Every thread calls this before any report. The others will make `reports` in all.
    DEVICE void open(u32 reports) const {
        if constexpr (HAS_CLUSTERS) {
            if (size == 1) return;
            wait_for_cluster();
            if (leads() && threadIdx.x == 0) inbox.arrive_expecting(reports * sizeof(u64));
            __syncwarp();
        }
    }

    // Stores in the leader's shared memory.
    DEVICE void report(u64& slot, u64 value) const {
        if (leads()) slot = value;
        else if constexpr (HAS_CLUSTERS) send_to_block(0, address_of(slot), inbox, value);
    }

    // All of the leader's threads wait for every report.
    DEVICE void collect() const {
        __syncthreads();
        if constexpr (HAS_CLUSTERS)
            if (size > 1) inbox.wait_for_cluster(0);
    }

private:
    static DEVICE u32 address_of(u64& slot) { return __cvta_generic_to_shared(&slot); }
};

// The groups that a block reads.
struct Share {
    u32 first, count;

    static DEVICE Share of(const Parameters& parameters, u32 rank, u32 groups) {
        const u32 first = smaller(rank * parameters.groups_per_block, groups);
        return {first, smaller(parameters.groups_per_block, groups - first)};
    }
};
