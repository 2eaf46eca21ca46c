// The blocks that share a row: a cluster, or one alone. Each reads a run of groups, and reports to the first.
#pragma once
#include "ptx/shared.cuh"

// Groups that follow each other.
struct Span { u32 first, count; };

struct Team {
    static constexpr bool HAS_CLUSTERS = FERROGEMM_ARCH >= 900;
    u32 size, rank, row;
    // Counts the bytes that this block has from the others.
    Barrier inbox;
    u32 phase = 0;

    // Touches no global memory.
    static DEVICE Team join(const Parameters& parameters, u64& barrier) {
        const u32 shift = HAS_CLUSTERS ? parameters.team_shift : 0, size = 1 << shift;
        const Team team = {size, blockIdx.x & (size - 1), blockIdx.x >> shift, {address_of(barrier)}};
        if (team.has_helpers()) {
            if (threadIdx.x == 0) team.inbox.init(1), publish_barriers();
            __syncthreads();
            if constexpr (HAS_CLUSTERS) arrive_at_cluster();
        }
        return team;
    }

    DEVICE bool leads() const { return rank == 0; }
    DEVICE bool has_helpers() const { return HAS_CLUSTERS && size > 1; }

    // This block's part of so many groups.
    DEVICE Span share(const Parameters& parameters, u32 groups) const {
        const u32 first = smaller(rank * parameters.groups_per_block, groups);
        return {first, smaller(parameters.groups_per_block, groups - first)};
    }

    // Every thread calls this once, before it sends anything.
    DEVICE void open() const {
        if constexpr (HAS_CLUSTERS)
            if (has_helpers()) wait_for_cluster();
    }

    // Stores in the shared memory of another block.
    DEVICE void send(u32 receiver, u64& slot, u64 value) const {
        if constexpr (HAS_CLUSTERS) send_to_block(receiver, address_of(slot), inbox, value);
    }

    // Stores in this block's shared memory and in the leader's.
    DEVICE void report(u64& slot, u64 value) const {
        slot = value;
        if (!leads()) send(0, slot, value);
    }

    // All of a block's threads wait for each other, and for so many `words` from other blocks.
    DEVICE void receive(u32 words) {
        if constexpr (HAS_CLUSTERS)
            if (has_helpers() && threadIdx.x == 0) inbox.arrive_expecting(words * sizeof(u64));
        __syncthreads();
        if constexpr (HAS_CLUSTERS)
            if (has_helpers()) inbox.wait_for_cluster(phase), phase ^= 1;
    }

    // After this, any block may overwrite what the others have read.
    DEVICE void meet() const {
        if constexpr (HAS_CLUSTERS)
            if (has_helpers()) release_shared_to_cluster(), cluster_sync();
    }

private:
    static DEVICE u32 address_of(u64& slot) { return __cvta_generic_to_shared(&slot); }
};
