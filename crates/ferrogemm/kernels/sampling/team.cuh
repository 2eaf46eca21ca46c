// The blocks that share a row: a cluster, or one alone. Each reads a run of groups, and reports to the first.
#pragma once
#include "ptx/shared.cuh"
#include "sampling/row.cuh"

struct Team {
    static constexpr bool HAS_CLUSTERS = FERROGEMM_ARCH >= 900;
    u32 size, rank, row;
    // Counts the bytes that this block has from the others.
    Barrier inbox;
    u32 phase = 0;

    // Touches no global memory.
    static DEVICE Team join(const Parameters& parameters, u64& barrier) {
        Team team = {1, 0, blockIdx.x, {address_of(barrier)}};
        if constexpr (HAS_CLUSTERS)
            team.size = parameters.team_size, team.rank = cluster_rank(), team.row = cluster_index();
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

    // Says that this thread has read what others may overwrite.
    DEVICE void arrive() const {
        if constexpr (HAS_CLUSTERS)
            if (has_helpers()) release_shared_to_cluster(), arrive_at_cluster();
    }

    // Follows `join` and each `arrive` in every thread, before any report.
    DEVICE void wait() const {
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

    // One word from each warp of the team.
    using WarpWords = u64[Config::LARGEST_TEAM * WARPS];

    DEVICE u32 warps_of_helpers() const { return (size - 1) * WARPS; }

    DEVICE void report_for_warp(WarpWords& words, u64 value) const {
        if (lane_index() == 0) report(words[rank * WARPS + threadIdx.x / WARP_SIZE], value);
        __syncwarp();
    }

    // Hands each word to one lane.
    DEVICE void for_words(const WarpWords& words, auto visit) const {
        UNROLL for (u32 first = 0; first < Config::LARGEST_TEAM * WARPS; first += WARP_SIZE)
            if (first + lane_index() < size * WARPS) visit(words[first + lane_index()]);
    }

    // All of a block's threads wait for each other, and for so many `words` from other blocks. If they all polled,
    // the assembler would take any loop around this for divergent.
    DEVICE void receive(u32 words) {
        if constexpr (HAS_CLUSTERS) {
            if (has_helpers() && threadIdx.x == 0) {
                inbox.arrive_expecting(words * sizeof(u64));
                inbox.wait_for_cluster(phase);
            }
            phase ^= 1;
        }
        __syncthreads();
    }

private:
    static DEVICE u32 address_of(u64& slot) { return __cvta_generic_to_shared(&slot); }
};
