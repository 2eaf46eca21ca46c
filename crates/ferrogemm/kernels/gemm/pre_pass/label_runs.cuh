// Finds the runs of equal labels, once for all blocks of a grouped GEMM. One block does it all.
#pragma once
#include "common/strided.cuh"
#include "common/warp_scan.cuh"
#include "ptx/dependent_launch.cuh"

DEVICE void find_label_runs(const Parameters& parameters) {
    constexpr u32 WARPS = 32, BATCH = 16;
    __shared__ u32 runs_of_warp[WARPS];
    const RowGroupsView& groups = parameters.groups;
    i32* runs = global_pointer<i32>(groups.runs);
    u32 warp = warp_index(), rows = groups.rows;
    u32 share = round_up(ceil_div(rows, WARPS), WARP_SIZE), begin = warp * share, end = smaller(begin + share, rows);

    // Calls `visit` for each 32 of the warp's rows, with a bit for every one that starts a run.
    auto for_each_word = [&](auto visit) {
        // Dead rows make one run whatever their labels, so zeros only ever follow a group.
        auto label = [&](u32 row) {
            const u64 address = groups.address + smaller(row, rows - 1) * groups.entry_bytes;
            return smaller<u32>(*global_pointer<u32>(address), groups.count);
        };
        NO_UNROLL for (u32 first = begin; first < end; first += BATCH * WARP_SIZE) {
            bool differs[BATCH];
            UNROLL for (u32 i = 0; i < BATCH; ++i) {
                u32 row = first + i * WARP_SIZE + lane_index();
                differs[i] = (label(row) != label(row - 1) | row == 0) & row < end;
            }
            UNROLL for (u32 i = 0; i < BATCH; ++i)
                visit(first + i * WARP_SIZE, __ballot_sync(ALL_LANES, differs[i]));
        }
    };

    allow_next_kernel();
    wait_for_previous_kernel();
    u32 count = 0;
    for_each_word([&](u32, u32 starts) { count += __popc(starts); });
    if (lane_index() == 0) runs_of_warp[warp] = count;
    __syncthreads();

    u32 through = running_sum(runs_of_warp[lane_index()]);
    u32 next = from_lane(through, warp) - count, total = from_last_lane(through);
    if (threadIdx.x == 0) {
        runs[0] = total;
        runs[1 + total] = rows;
    }
    if (count == 0) return;
    for_each_word([&](u32 first_row, u32 starts) {
        if (starts >> lane_index() & 1)
            runs[1 + next + __popc(starts & ((1u << lane_index()) - 1))] = first_row + lane_index();
        next += __popc(starts);
    });
}
