// The scan's producers: a warp each for keys, queries, records and values. The last also stores the results that the
// consumers leave in the values' place.
//
// On Hopper one lane moves whole chunks by TMA. A sequence's ragged end goes by `cp.async`, as everything does on the
// portable path, since that gives zeros in place of the next sequence's tokens.
#pragma once
#include "delta_net/scan_stages.cuh"
#include "ptx/small_copies.cuh"
#include "ptx/tma.cuh"

template <class Config> struct ScanLoader {
    using Stages = ScanStages<Config>;
    using Task = ScanTask<Config>;
    static constexpr u32 SIZE = Config::SIZE, ARRIVALS = Config::IS_HOPPER ? WARPGROUP_WARPS : GROUP_THREADS;
    // Where records are still being made, so many are waited for at once.
    static constexpr u32 POLLED_CHUNKS = 4;

    static DEVICE void run(const Parameters& parameters, const Task& task, Stages stages, u32 role) {
        const Work& work = parameters.work;
        const u32 key_head = task.head / work.sharers;
        // Transitions go with the keys.
        NO_UNROLL for (u32 index = 0; role < WARPGROUP_WARPS && index < task.transitions(); ++index) {
            begin(stages);
            const u64 source = task.summary(parameters, index + 1).transition();
            if (role == 0) load_bytes(stages, stages.keys(), source, Summary<SIZE>::TRANSITION_BYTES);
            end(stages);
        }
        if (role == 0) {
            NO_UNROLL for (u32 chunk = 0; chunk < task.chunks(); ++chunk) {
                begin(stages);
                load_rows<SIZE>(stages, stages.keys(), work.key, parameters.key_map, key_head, 0, task.chunk(chunk));
                end(stages);
            }
        } else if (role == 1) {
            NO_UNROLL for (u32 chunk = 0; chunk < task.chunks(); ++chunk) {
                begin(stages);
                if constexpr (!Config::SUMMARIZES)
                    load_rows<SIZE>(stages, stages.queries(), work.query, parameters.query_map, key_head, 0,
                                    task.chunk(chunk));
                end(stages);
            }
        } else if (role == 2) {
            move_records(parameters, task, stages);
        } else if (role == 3) {
            move_values(parameters, task, stages);
        }
    }

private:
    static DEVICE void move_records(const Parameters& parameters, const Task& task, Stages stages) {
        const auto flag = [&](u32 chunk) { return task.record(parameters, chunk).flag(task.first_row / MMA_ROWS); };
        NO_UNROLL for (u32 chunk = 0; chunk < task.chunks(); ++chunk) {
            if constexpr (Config::OVERLAPS) {
                if (chunk % POLLED_CHUNKS == 0) {
                    const GlobalFlag own = flag(smaller(chunk + lane_index() % POLLED_CHUNKS, task.chunks() - 1));
                    own.wait();
                    fence_global_async_proxy();
                    own.lower();
                }
            }
            begin(stages);
            const u64 record = task.record(parameters, chunk).address;
            UNROLL for (u32 band = 0; band < CHUNK_PIECES; ++band) {
                const u32 zeros = Bands::zero_bytes(band);
                load_bytes(stages, stages.band(band) + zeros, record + Bands::packed(band) + zeros,
                           Bands::BAND_BYTES - zeros);
            }
            load_bytes(stages, stages.factors(), record + Record::FACTORS, Factors::BYTES);
            end(stages);
        }
    }

    static DEVICE void move_values(const Parameters& parameters, const Task& task, Stages stages) {
        NO_UNROLL for (u32 chunk = 0; chunk < task.chunks() + Config::STAGES; ++chunk) {
            begin(stages);
            if (!Config::SUMMARIZES && chunk >= Config::STAGES)
                store_results(parameters, task, stages.values(), task.chunk(chunk - Config::STAGES));
            if (chunk >= task.chunks()) {
                stages.ring.advance();
                continue;
            }
            if (!task.finds_transition)
                load_rows<Task::ROWS>(stages, stages.values(), parameters.work.value, parameters.value_map, task.head,
                                      task.first_row, task.chunk(chunk));
            end(stages);
        }
    }

    static DEVICE void begin(const Stages& stages) {
        stages.ring.wait_until_empty();
        if constexpr (Config::IS_HOPPER) fence_async_proxy();
    }

    static DEVICE void end(Stages& stages) {
        if constexpr (Config::IS_HOPPER) {
            __syncwarp();
            stages.ring.full_barrier().arrive_if(lane_index() == 0);
        } else {
            stages.ring.full_barrier().arrive_after_copies();
        }
        stages.ring.advance();
    }

    static DEVICE void load_bytes(const Stages& stages, u32 target, u64 source, u32 bytes) {
        if constexpr (Config::IS_HOPPER) {
            if (elect_one()) {
                stages.ring.full_barrier().expect(bytes);
                tma_load_bytes(target, source, bytes, stages.ring.full_barrier(), l2_policy(false));
            }
        } else {
            for (u32 at = lane_index() * VECTOR_BYTES; at < bytes; at += WARP_SIZE * VECTOR_BYTES)
                copy_whole_vector_async(target + at, source + at);
        }
    }

    template <u32 COLS>
    static DEVICE void load_rows(const Stages& stages, u32 panels, const TokenView& view, const TensorMap& map,
                                 u32 head, u32 first_col, Span chunk) {
        if (!Config::IS_HOPPER || chunk.count < CHUNK) {
            ChunkRows<COLS, WARP_SIZE>(view, head, chunk.first, chunk.count, first_col).load_async(panels);
            if constexpr (Config::IS_HOPPER) {
                wait_for_own_copies();
                fence_async_proxy();
            }
        } else if constexpr (Config::IS_HOPPER) {
            if (elect_one()) {
                const Barrier full = stages.ring.full_barrier();
                full.expect(COLS / PANEL_COLS * PANEL_BYTES);
                UNROLL for (u32 panel = 0; panel < COLS / PANEL_COLS; ++panel)
                    tma_load(panels + panel * PANEL_BYTES, &map, corner(head, first_col, panel, chunk), full,
                             l2_policy(false));
            }
        }
    }

    static DEVICE void store_results(const Parameters& parameters, const Task& task, u32 panels, Span chunk) {
        if (!Config::IS_HOPPER || chunk.count < CHUNK) {
            ChunkRows<Task::ROWS, WARP_SIZE>(parameters.work.out, task.head, chunk.first, chunk.count, task.first_row)
                .store(panels);
        } else if constexpr (Config::IS_HOPPER) {
            if (elect_one()) {
                UNROLL for (u32 panel = 0; panel < Config::GROUPS; ++panel)
                    tma_store(&parameters.out_map, corner(task.head, task.first_row, panel, chunk),
                              panels + panel * PANEL_BYTES);
                commit_stores();
                wait_until_stores_have_read<0>();
            }
        }
        __syncwarp();
    }

    static DEVICE Corner corner(u32 head, u32 first_col, u32 panel, Span chunk) {
        return {i32(first_col + panel * PANEL_COLS), i32(chunk.first), i32(head)};
    }
};
