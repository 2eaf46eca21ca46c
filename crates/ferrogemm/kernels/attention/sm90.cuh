// Attention on Hopper, in the manner of FlashAttention-3: persistent and warp-specialised. A producer
// loads, and each consumer warpgroup takes 64 rows.
//
// A step starts the scores of one tile of keys and the weighted values of the tile before, then takes the
// softmax of the first while the second runs. Warpgroups start their steps in turn (ping-pong), so one's
// softmax also hides behind the others' products. Steps carry on from one tile of queries into the next, and
// so the tensor cores never drain.
#pragma once
#include "attention/gather.cuh"
#include "attention/sm90_stages.cuh"

template <class Config> struct AttentionConsumer {
    using Stages = AttentionStages<Config>;
    using Rows = Softmax<Config>;
    static constexpr u32 WARPGROUPS = Config::tile_rows / MMA_ROWS;
    static constexpr u32 SCORE_STEPS = Config::head_size / MMA_DEPTH, VALUE_STEPS = Config::tile_keys / MMA_DEPTH;

    const Work& work;
    Stages stages;
    u32 warp;

    QueryTile tile;
    i32 key;
    Rows softmax;
    f32 scores[Rows::SCORES], totals[Config::value_size / 2], shrinkage[2];
    u32 weights[VALUE_STEPS][4];

    DEVICE AttentionConsumer(const Work& work, Stages stages, u32 warp) : work(work), stages(stages), warp(warp) {}

    DEVICE u32 warpgroup() const { return warp / WARPGROUP_WARPS; }

    DEVICE void wait_for_turn() const {
        if constexpr (WARPGROUPS > 1)
            asm volatile("bar.sync %0, %1;" : : "r"(1 + warpgroup()), "n"(2 * WARPGROUP_THREADS) : "memory");
    }

    DEVICE void pass_turn() const {
        u32 next = warpgroup() == WARPGROUPS - 1 ? 0 : warpgroup() + 1;
        if constexpr (WARPGROUPS > 1)
            asm volatile("bar.arrive %0, %1;" : : "r"(1 + next), "n"(2 * WARPGROUP_THREADS) : "memory");
    }

    // False after the last.
    DEVICE bool begin_tile() {
        stages.queries.wait_until_full();
        tile = QueryTile::load(stages.note(stages.queries.slot)).steering();
        key = Config::gathers || Config::has_window ? tile.key_begin : 0;
        softmax = {};
        return tile.rows != 0;
    }

    // Gathered rows are ordinary writes, which need a fence before wgmma reads them. A step's two stages share one.
    DEVICE void fence_gathered(bool with_next_stage) const {
        if constexpr (Config::gathers) {
            if (with_next_stage) stages.operands.wait_until_full();
            fence_async_proxy();
        }
    }

    // This and `start_values` return the stage to release after their wait.
    DEVICE auto start_scores(bool values_follow) {
        MmaOperand<true> left(stages.query_address(stages.queries.slot) + warpgroup() * MMA_ROWS * LINE_BYTES);
        MmaOperand<true> right(stages.operand_address());
        auto stage = stages.operands;
        stages.operands.advance();
        stage.wait_until_full();
        // Even if these keys came by TMA, a tile's queries did not, nor the values at the start of a window.
        if constexpr (Config::gathers) {
            auto is_boxed = [&](i32 key) { return KeyFinder<Config>::is_boxed(work, tile, key); };
            if (key == tile.key_begin || !is_boxed(key) || (Config::has_window && !is_boxed(key - Config::tile_keys)))
                fence_gathered(values_follow);
        }
        wait_for_turn();
        wgmma_fence();
        UNROLL for (u32 step = 0; step < SCORE_STEPS; ++step) {
            u32 panel = step / MMAS_PER_LINE, part = step % MMAS_PER_LINE;
            u64 keys = right.descriptor(panel * Config::tile_keys, part);
            Config::score(scores, left.descriptor(panel * Config::tile_rows, part), keys, step > 0);
        }
        wgmma_commit();
        return stage;
    }

    DEVICE auto start_values() {
        MmaOperand<false, Config::tile_keys> values(stages.operand_address());
        auto stage = stages.operands;
        stages.operands.advance();
        stage.wait_until_full();
        wgmma_fence();
        UNROLL for (u32 step = 0; step < VALUE_STEPS; ++step)
            Config::add_values(totals, weights[step], values.descriptor(0, step), true);
        wgmma_commit();
        return stage;
    }

    template <u32 PENDING> DEVICE void finish_scores(auto stage) {
        wgmma_wait<PENDING>();
        pin(scores);
        stage.release();
        Rows::mask(scores, work, tile, warp * WARP_ROWS, key);
        softmax.raise_maximum_lazily(scores, work.log2_scale, work.slack, shrinkage);
    }

    DEVICE void weigh_scores() {
        softmax.weigh(scores, work.log2_scale);
        pin(scores);
        key += Config::tile_keys;
    }

    DEVICE void finish_values(auto stage) {
        wgmma_wait<0>();
        pin(totals);
        stage.release();
    }

    DEVICE void pack_weights() {
        UNROLL for (u32 step = 0; step < VALUE_STEPS; ++step) {
            Rows::pack(scores, step, weights[step]);
            UNROLL for (u32 i = 0; i < 4; ++i)
                asm volatile("" : "+r"(weights[step][i]) : : "memory");
        }
    }

    DEVICE void step() {
        auto keys = start_scores(true);
        auto values = start_values();
        pass_turn();
        finish_scores<1>(keys);
        // The products of narrow values have ended by now, and their exponentials gain by mixing with the packing.
        constexpr bool WEIGHS_LAST = Config::value_size == 64;
        if constexpr (!WEIGHS_LAST) weigh_scores();
        // This passes at once. Its loop keeps the assembler from moving the next wait above the softmax.
        values.wait_until_full();
        finish_values(values);
        if constexpr (WEIGHS_LAST) weigh_scores();
        pack_weights();
    }

    DEVICE void clear_totals() {
        UNROLL for (u32 i = 0; i < Config::value_size / 2; ++i)
            totals[i] = 0.0f;
        pin(totals);
    }

    // For the tile before the current one.
    DEVICE void store(const Rows& finished) {
        auto slot = stages.queries;
        slot.slot ^= 1;
        QueryTile own = QueryTile::load(stages.note(slot.slot)).steering();
        if constexpr (Config::stages_results) {
            store_staged_results<Config>(
                work, own, warp * WARP_ROWS, finished.summed(), totals, stages.query_address(slot.slot));
            slot.release();
        } else {
            slot.release();
            __syncwarp();
            store_results<Config>(work, own, warp * WARP_ROWS, 0, finished.summed(), totals);
        }
        // Without this the compiler takes the whole loop for divergent, and uses no uniform registers.
        __syncwarp();
    }

    DEVICE void run() {
        static_assert(Stages::QUERY_SLOTS == 2);
        if (!begin_tile()) return;
        if (warpgroup() == WARPGROUPS - 1) pass_turn();
        auto keys = start_scores(false);
        pass_turn();
        finish_scores<0>(keys);
        weigh_scores();
        pack_weights();
        Rows finished;
        while (true) {
            clear_totals();
            NO_UNROLL while (key < tile.key_end) {
                step();
                Rows::shrink(totals, shrinkage);
                pin(totals);
            }
            finished = softmax;
            stages.queries.advance();
            if (!begin_tile()) break;
            step();
            store(finished);
        }
        fence_gathered(true);
        finish_values(start_values());
        store(finished);
        // No barrier is left half full.
        if (warpgroup() == 0) wait_for_turn();
    }
};

template <class Config> DEVICE void hopper_attention(const Parameters& parameters) {
    using Stages = AttentionStages<Config>;
    using Producer = typename Config::template Producer<Config>;
    Stages stages{dynamic_shared_base()};
    u32 warp = warp_index();
    if (warp == 0 && elect_one()) {
        stages.init(Producer::QUERY_ARRIVALS, Producer::OPERAND_ARRIVALS);
        publish_barriers();
    }
    __syncwarp();
    Producer producer(parameters, stages);
    __syncthreads();
    if (warp >= Stages::CONSUMER_WARPS) {
        if constexpr (Config::consumer_registers > 0) lower_register_limit<Config::producer_registers>();
        if (warp < Stages::CONSUMER_WARPS + Producer::WARPS) producer.run();
    } else {
        if constexpr (Config::consumer_registers > 0) raise_register_limit<Config::consumer_registers>();
        wait_for_previous_kernel();
        AttentionConsumer<Config>(parameters.work, stages, warp).run();
    }
}
