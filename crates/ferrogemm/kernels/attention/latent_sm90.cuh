// Latent attention on Hopper, dense or sparse, for tiles of 64 rows.
//
// The scorer warpgroup keeps the queries in registers, which halves what its products read from shared memory and
// leaves all of that to the keys. Two adder warpgroups each sum half the columns of the results, and do the loading
// and widening. They take turns: the adders issue one step's products just as the next one's scores end, and so
// fill the tensor cores during its softmax. Left to themselves, both would want them at the same time.
#pragma once
#include "attention/fp16_queries.cuh"
#include "attention/latent_loader.cuh"

// BF16 queries may be multiplied as FP16.
template <class Config> constexpr bool RESTATES = !is_same<typename Config::Element, typename Config::Multiplicand>;
template <class Config> constexpr u32 LOG2_GAIN = RESTATES<Config> ? FP16_LOG2_GAIN : 0;

template <class Config> struct LatentScorer {
    using Stages = LatentStages<Config>;
    using Keys = Panels<Config::tile_keys>;
    using Rows = Softmax<Config>;
    static constexpr u32 STEPS = Config::head_size / MMA_DEPTH;

    // With few rows, the last warp has least to do.
    static constexpr u32 NOTING_WARP = WARPGROUP_WARPS - 1;

    // One warp notes the tiles for all, between its own tiles, when it has registers to spare.
    static DEVICE void note_tile(const Work& work, Stages stages, u32 index) {
        auto schedule = Schedule<Config>::load(stages.shared + Stages::SCHEDULE);
        QueryTile tile = schedule.next(work, lane_index() == 0);
        stages.note_ring(index).wait_until_empty();
        __syncwarp();
        if (lane_index() == 0) {
            schedule.store(stages.shared + Stages::SCHEDULE);
            tile.store(stages.note(index));
            stages.note_ring(index).full_barrier().arrive();
        }
        KeyFinder<Config>::prefetch_table(work, tile);
        __syncwarp();
    }

    static DEVICE void attend(const Work& work, Stages stages, Ring<Stages::SLOTS>& ring, const QueryTile& tile,
                              u32 index, u32 warp) {
        static_assert(Stages::QUERY_SLOTS == 2);
        Barrier first = ring.empty_barrier();
        u32 own_slot = ring.slot;
        ring.wait_until_full();
        ring.advance();
        if (warp * WARP_ROWS >= Config::tile_keys) own_slot = ring.slot;
        Barrier second = ring.empty_barrier();
        ring.wait_until_full();
        ring.advance();
        u32 queries[STEPS][4],
            address = stages.slot(own_slot) + Keys::lane_offset(warp * WARP_ROWS % Config::tile_keys);
        u32 last_queries = stages.shared + Stages::LAST_QUERIES;
        UNROLL for (u32 step = 0; step < STEPS; ++step)
            load_matrices(queries[step], Keys::at_step(address, step));
        // TMA may refill these slots.
        fence_async_proxy();
        __syncwarp();
        first.arrive_if(lane_index() == 0);
        second.arrive_if(lane_index() == 0);
        f32 unit = 1.0f, log2_scale = work.log2_scale, slack = work.slack;
        if (RESTATES<Config> && i32(warp * WARP_ROWS) < tile.rows) {
            unit = restate_as_fp16(queries);
            log2_scale = uniform(unit == unit ? clamp(unit * log2_scale, 0x1p-126f, -LOWEST) : unit);
            slack = uniform(fminf(__fdividef(slack * work.log2_scale, log2_scale), 0x1p126f));
            unit = uniform(unit);
        }
        store_matrices_transposed(last_queries + Keys::crossed_lane_offset(2 * warp), queries[STEPS - 1]);

        Rows softmax;
        i32 entry = Config::is_sparse ? KeyFinder<Config>::look_up(work, tile, tile.key_begin + lane_index()) : 0;
        ring.wait_until_full();
        fence_async_proxy();
        NO_UNROLL for (i32 key = tile.key_begin; key < tile.key_end; key += Config::tile_keys) {
            auto own = ring;
            ring.advance();
            f32 scores[Rows::SCORES], shrinkage[2];
            MmaOperand<true> keys(stages.slot(own.slot));
            wgmma_fence();
            UNROLL for (u32 turn = 0; turn < STEPS; ++turn) {
                // RoPE comes first, since the weights take its place.
                u32 step = STEPS - 1 - turn;
                u64 right = keys.descriptor(step / MMAS_PER_LINE * Config::tile_keys, step % MMAS_PER_LINE);
                if (turn == 0)
                    Config::start_scores(scores, MmaOperand<false>(last_queries).descriptor(0, 0), right, false);
                else Config::score(scores, queries[step], right, true);
            }
            wgmma_commit();
            // The last products hide this. The fence is for the next keys, and for the last step's weights.
            bool owes_turn = key != tile.key_begin;
            if (key + i32(Config::tile_keys) < tile.key_end) ring.wait_until_full();
            fence_async_proxy();
            if (owes_turn) Stages::Issued::sync();
            wgmma_wait<0>();
            pin(scores);
            Stages::Turn::arrive(owes_turn);

            if constexpr (Config::is_sparse) Rows::mask_absent(scores, work, KeyFinder<Config>::is_slot(work, entry));
            else Rows::mask(scores, work, tile, warp * WARP_ROWS, key);
            softmax.raise_maximum_lazily(scores, log2_scale, slack, shrinkage);
            // The four lanes of a row agree.
            store_shared(stages.shrinkage(own.slot), shrinkage[0], shrinkage[1]);
            __syncwarp();
            own.empty_barrier().arrive_if(lane_index() == 0);
            if constexpr (Config::is_sparse)
                entry = KeyFinder<Config>::look_up(work, tile, key + Config::tile_keys + lane_index());
            softmax.template weigh<LOG2_GAIN<Config>>(scores, log2_scale);
            u32 weights = stages.slot(own.slot) + Stages::Rows::ROPE + Keys::crossed_lane_offset(2 * warp);
            UNROLL for (u32 step = 0; step < Config::tile_keys / MMA_DEPTH; ++step) {
                u32 words[4];
                Rows::pack(scores, step, words);
                store_matrices_transposed(weights + step * MMA_DEPTH * LINE_BYTES, words);
            }
        }
        softmax = softmax.summed();
        if constexpr (RESTATES<Config>) {
            UNROLL for (u32 half = 0; half < 2; ++half) {
                if (softmax.sum[half] != 0.0f) softmax.largest[half] *= unit;
                softmax.sum[half] *= 1.0f / (1 << LOG2_GAIN<Config>);
            }
        }
        Stages::Issued::sync();
        store_shared(stages.softmax(index),
                     float4{softmax.largest[0], softmax.largest[1], softmax.sum[0], softmax.sum[1]});
        fence_async_proxy();
        Stages::Turn::arrive();
    }

    static DEVICE void run(const Work& work, Stages stages, u32 warp) {
        auto ring = stages.ring();
        if (threadIdx.x == NOTING_WARP * WARP_SIZE) Schedule<Config>::clear_notes(work);
        __syncwarp();
        NO_UNROLL for (i32 index = -i32(Stages::TILES_AHEAD);; ++index) {
            if (warp == NOTING_WARP) note_tile(work, stages, index + Stages::TILES_AHEAD);
            if (index < 0) continue;
            stages.note_ring(index).wait_until_full();
            QueryTile tile = QueryTile::load(stages.note(index)).steering();
            if (tile.rows == 0) break;
            tile.batch = uniform(tile.batch);
            stages.note_ring(index).release();
            __syncwarp();
            attend(work, stages, ring, tile, index, warp);
        }
        // No barrier is left half full.
        Stages::Issued::sync();
    }
};

template <class Config> struct LatentAdder {
    using Stages = LatentStages<Config>;
    using Rows = Softmax<Config>;
    static constexpr u32 COLS = Config::value_size / 2;

    // `warp` counts from the adders' first.
    static DEVICE void run(const Parameters& parameters, Stages stages, u32 warp) {
        auto ring = stages.ring();
        LatentLoader<Config> loader;
        Stages::Issued::arrive();
        loader.begin(parameters, stages);
        u32 first_col = warp / WARPGROUP_WARPS * COLS;
        NO_UNROLL for (u32 index = 0;; ++index) {
            stages.note_ring(index).wait_until_full();
            QueryTile tile = QueryTile::load(stages.note(index)).steering();
            if (tile.rows == 0) break;
            loader.forget_addresses();
            NO_UNROLL for (u32 step = 0; step < Stages::QUERY_SLOTS; ++step, ring.advance()) {
                sync_warps<Stages::ADDER_WARPS>();
                loader.pass(parameters, stages, ring.slot);
                ring.empty_barrier().wait(ring.parity);
            }

            f32 totals[COLS / 2] = {};
            NO_UNROLL for (i32 left = tile.key_end - tile.key_begin; left > 0;
                           left -= Config::tile_keys, ring.advance()) {
                ring.empty_barrier().wait(ring.parity);
                float2 shrinkage = load_shared_f32x2(stages.shrinkage(ring.slot));
                Rows::shrink(totals, {shrinkage.x, shrinkage.y});
                pin(totals);
                MmaOperand<false, Config::tile_keys> weights(stages.slot(ring.slot) + Stages::Rows::ROPE);
                MmaOperand<false, Config::tile_keys> values(
                    stages.slot(ring.slot) + Panels<Config::tile_keys>::bytes(first_col));
                Stages::Turn::sync();
                wgmma_fence();
                UNROLL for (u32 step = 0; step < Config::tile_keys / MMA_DEPTH; ++step)
                    Config::add_values(totals, weights.descriptor(0, step), values.descriptor(0, step), true);
                wgmma_commit();
                Stages::Issued::arrive();
                loader.pass(parameters, stages, ring.slot);
                wgmma_wait<0>();
                pin(totals);
            }
            float4 last = load_shared_f32x4(stages.softmax(index));
            Rows softmax{{last.x, last.y}, {last.z, last.w}};
            if constexpr (RESTATES<Config>) {
                UNROLL for (f32& total : totals)
                    total *= 1.0f / (1 << LOG2_GAIN<Config>);
            }
            tile = QueryTile::load(stages.note(index)).steering();
            stages.note_ring(index).release();
            __syncwarp();
            store_results<Config>(parameters.work, tile, warp % WARPGROUP_WARPS * WARP_ROWS, first_col, softmax,
                                  totals);
            __syncwarp();
        }
        wait_for_own_copies();
    }
};

template <class Config> DEVICE void hopper_latent_attention(const Parameters& parameters) {
    using Stages = LatentStages<Config>;
    Stages stages{dynamic_shared_base()};
    u32 warp = warp_index();
    if (threadIdx.x == 0) stages.init();
    __syncwarp();
    Schedule<Config> schedule = begin_gathering<Config>(parameters, stages.shared + Stages::SCRATCH);
    if (threadIdx.x == 0) schedule.store(stages.shared + Stages::SCHEDULE);
    __syncthreads();
    if (warp < WARPGROUP_WARPS) {
        raise_register_limit<Config::scorer_registers>();
        LatentScorer<Config>::run(parameters.work, stages, warp);
    } else {
        lower_register_limit<Config::adder_registers>();
        LatentAdder<Config>::run(parameters, stages, warp - WARPGROUP_WARPS);
    }
}
