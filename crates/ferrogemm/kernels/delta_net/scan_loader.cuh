// The scan's producer warpgroup. It fills the stages, and stores the results that the consumers leave in them.
//
// On Hopper one thread moves whole chunks by TMA. A sequence's ragged end goes by `cp.async`, as everything does on
// the portable path, since that gives zeros in place of the next sequence's tokens.
#pragma once
#include "delta_net/scan_stages.cuh"
#include "ptx/small_copies.cuh"
#include "ptx/tma.cuh"

template <class Config> struct ScanLoader {
    using Stages = ScanStages<Config>;
    using Loaders = Meeting<1, GROUP_THREADS>;
    static constexpr u32 SIZE = Config::SIZE, ROWS = ScanTask<Config>::ROWS;
    static constexpr u32 ARRIVALS = Config::IS_HOPPER ? 1 : GROUP_THREADS;

    static DEVICE void run(const Parameters& parameters, const ScanTask<Config>& task, Stages stages) {
        const u32 transitions = task.transitions(), steps = transitions + task.chunks();
        const u32 key_head = task.head / (parameters.work.value_heads / parameters.work.key_heads);
        const bool leads = warp_index() % WARPGROUP_WARPS == 0 && elect_one();
        NO_UNROLL for (u32 step = 0; step < steps + Config::STAGES; ++step) {
            stages.ring.wait_until_empty();
            if constexpr (Config::IS_HOPPER)
                if (leads) fence_async_proxy();
            if (!Config::SUMMARIZES && step >= transitions + Config::STAGES)
                store_results(parameters, task, stages, step - transitions - Config::STAGES, leads);
            // This also keeps any warp from falling a whole phase behind.
            Loaders::sync();
            if (step < transitions)
                load_last(stages, stages.keys(), task.summary(parameters, step + 1).transition(),
                          Summary<SIZE>::TRANSITION_BYTES, leads);
            else if (step < steps) load_chunk(parameters, task, stages, key_head, step - transitions, leads);
            stages.ring.advance();
            __syncwarp();
        }
    }

private:
    // Copies consecutive bytes, and hands the stage over once everything has landed.
    static DEVICE void load_last(const Stages& stages, u32 target, u64 source, u32 bytes, bool leads) {
        const Barrier full = stages.ring.full_barrier();
        if constexpr (Config::IS_HOPPER) {
            if (leads) {
                full.arrive_expecting(bytes);
                tma_load_bytes(target, source, bytes, full, l2_policy(false));
            }
        } else {
            for (u32 at = threadIdx.x % GROUP_THREADS * VECTOR_BYTES; at < bytes; at += GROUP_THREADS * VECTOR_BYTES)
                copy_whole_vector_async(target + at, source + at);
            full.arrive_after_copies();
        }
    }

    static DEVICE void load_chunk(const Parameters& parameters, const ScanTask<Config>& task, const Stages& stages,
                                  u32 key_head, u32 chunk, bool leads) {
        const Work& work = parameters.work;
        const u32 first = task.segment.span.first + chunk * CHUNK, tokens = task.segment.span.count - chunk * CHUNK;
        if (!Config::IS_HOPPER || tokens < CHUNK) {
            ChunkRows<SIZE>(work.key, key_head, first, tokens).load_async(stages.keys());
            if (!Config::SUMMARIZES) ChunkRows<SIZE>(work.query, key_head, first, tokens).load_async(stages.queries());
            if (!task.finds_transition)
                ChunkRows<ROWS>(work.value, task.head, first, tokens, task.first_row).load_async(stages.values());
            if constexpr (Config::IS_HOPPER) {
                wait_for_own_copies();
                fence_async_proxy();
                Loaders::sync();
            }
        } else if constexpr (Config::IS_HOPPER) {
            const auto load = [&](u32 panels, const TensorMap* map, u32 head, u32 first_col, u32 cols) {
                const Barrier full = stages.ring.full_barrier();
                full.expect(cols / PANEL_COLS * PANEL_BYTES);
                UNROLL for (u32 panel = 0; panel < cols / PANEL_COLS; ++panel)
                    tma_load(panels + panel * PANEL_BYTES, map,
                             {i32(first_col + panel * PANEL_COLS), i32(first), i32(head)}, full, l2_policy(false));
            };
            if (leads) {
                load(stages.keys(), &parameters.key_map, key_head, 0, SIZE);
                if (!Config::SUMMARIZES) load(stages.queries(), &parameters.query_map, key_head, 0, SIZE);
                if (!task.finds_transition)
                    load(stages.values(), &parameters.value_map, task.head, task.first_row, ROWS);
            }
        }
        const u64 record = Record::address(parameters, task.segment.record + chunk, task.head);
        load_last(stages, stages.record(), record, Record::BYTES, leads);
    }

    static DEVICE void store_results(const Parameters& parameters, const ScanTask<Config>& task, const Stages& stages,
                                     u32 chunk, bool leads) {
        const u32 first = task.segment.span.first + chunk * CHUNK, tokens = task.segment.span.count - chunk * CHUNK;
        if (!Config::IS_HOPPER || tokens < CHUNK) {
            ChunkRows<ROWS>(parameters.work.out, task.head, first, tokens, task.first_row).store(stages.values());
        } else if constexpr (Config::IS_HOPPER) {
            if (leads) {
                UNROLL for (u32 panel = 0; panel < Config::GROUPS; ++panel)
                    tma_store(&parameters.out_map,
                              {i32(task.first_row + panel * PANEL_COLS), i32(first), i32(task.head)},
                              stages.values() + panel * PANEL_BYTES);
                commit_stores();
                wait_until_stores_have_read<0>();
            }
            __syncwarp();
        }
    }
};
