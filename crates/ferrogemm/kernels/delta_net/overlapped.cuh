// Both passes in one launch, for a single sequence whose scan leaves most multiprocessors idle. The first blocks
// prepare, with a task for each warpgroup. They never wait for long, so it does no harm if the others start late.
#pragma once
#include "delta_net/prepare.cuh"
#include "delta_net/scan.cuh"

// Far ahead of the scan, records and keys would leave L2 before it comes to them.
DEVICE void let_scan_catch_up(GlobalFlag flag) {
    constexpr u32 MOST_POLLS = 48, PAUSE_NANOSECONDS = 200;
    NO_UNROLL for (u32 polls = 0; polls < MOST_POLLS && flag.is_raised(); ++polls)
        __nanosleep(PAUSE_NANOSECONDS);
}

template <class Config> DEVICE void overlapped(const Parameters& parameters) {
    constexpr u32 GROUPS = Config::THREADS / GROUP_THREADS, GROUP_BYTES = round_up(Chunked::PREPARING_BYTES, 1024u);
    static_assert(GROUPS * GROUP_BYTES <= Config::SHARED_BYTES);
    const u32 preparers = gridDim.x - parameters.work.value_heads * Config::PARTS;
    if (blockIdx.x >= preparers) return scan_as_block<Config>(parameters, blockIdx.x - preparers);

    const u32 group = warp_index() / WARPGROUP_WARPS;
    const PreparingMemory memory{dynamic_shared_base() + group * GROUP_BYTES};
    wait_for_previous_kernel();
    allow_next_kernel();
    NO_UNROLL for (u32 index = group * preparers + blockIdx.x;; index += GROUPS * preparers) {
        const PreparingTask task(parameters, index);
        const Span span = span_of(parameters.work, 0);
        if (task.record >= ceil_div(span.count, CHUNK)) return;
        prepare_chunk<Config>(parameters, memory, task, 0, span.after(task.record * CHUNK));
        sync_warpgroup<Config>();
        const u32 flag = threadIdx.x % GROUP_THREADS;
        if (flag < task.heads * Config::PARTS) {
            const Record record(parameters, task.record, task.first_head + flag / Config::PARTS);
            record.flag(flag % Config::PARTS).raise();
            let_scan_catch_up(record.flag(flag % Config::PARTS));
        }
        __syncwarp();
        sync_warpgroup<Config>();
    }
}
