// The producer of the Hopper kernel for caches, packed heads and split keys: one or two warpgroups, which gather rows.
#pragma once
#include "attention/early_prefetch.cuh"
#include "attention/sm90_stages.cuh"

template <class Config> struct GatheringProducer {
    using Stages = AttentionStages<Config>;
    static constexpr u32 WARPS = Config::threads / WARP_SIZE - Stages::CONSUMER_WARPS, THREADS = WARPS * WARP_SIZE;
    using Rows = Gatherer<Config, THREADS>;
    static constexpr bool WIDENS = Config::format != PLAIN;
    static constexpr u32 QUERY_ARRIVALS = THREADS + 1;
    static constexpr u32 OPERAND_ARRIVALS = WIDENS ? WARPS : THREADS;
    // How many stages of E4M3 are on their way at once. The consumers need the others.
    static constexpr u32 LAG = Config::stages - (Config::tile_rows == MMA_ROWS || Config::stages <= 4 ? 2 : 3);

    // Where this thread's row of a step lies.
    struct Step {
        KeyPlace place;
        u32 head;
        bool is_boxed;
    };

    const Parameters& parameters;
    Stages stages;
    Schedule<Config> schedule;
    Rows rows{threadIdx.x - Stages::CONSUMER_WARPS * WARP_SIZE};
    u32 warp = warp_index() - Stages::CONSUMER_WARPS;
    // The stages that still hold E4M3: the oldest, how many, and from the newest on whether each has values.
    u32 oldest = 0, narrow = 0, have_values = 0;

    // The whole block calls this.
    DEVICE GatheringProducer(const Parameters& parameters, Stages stages)
        : parameters(parameters), stages(stages),
          schedule(begin_gathering<Config>(parameters, stages.shared + Stages::SCRATCH)) {}

    DEVICE void widen_oldest() {
        u32 target = stages.operand_address(oldest);
        --narrow;
        if (Config::value_size != Config::head_size && (have_values >> narrow & 1))
            rows.template widen<Config::value_size, 3>(target);
        else rows.template widen<Config::head_size, 3>(target);
        __syncwarp();
        Ring<Config::stages>{stages.operands.barriers, oldest}.full_barrier().arrive_if(lane_index() == 0);
        oldest = oldest == Config::stages - 1 ? 0 : oldest + 1;
    }

    // A warp issues its boxes one by one, so they go round the warps.
    template <u32 COLS> DEVICE void load_boxes(const TensorMap& map, Broadcast steps, const Step& step) const {
        using Copier = typename Rows::Keys;
        using Target = Panels<Config::tile_keys>;
        Barrier full = stages.operands.full_barrier();
        u32 box_rows = parameters.work.box_rows;
        NO_UNROLL for (u32 row = warp * box_rows; row < Config::tile_keys; row += WARPS * box_rows) {
            // That lane has found one of the box's first rows.
            u32 lane = row / Copier::PASS_ROWS, page = from_lane(step.place.page, lane);
            i32 offset = from_lane(step.place.offset, lane) - warp * (WARP_SIZE / Copier::MEMBERS);
            if (elect_one()) {
                UNROLL for (u32 col = 0; col < COLS; col += PANEL_COLS)
                    tma_load_4d(stages.operand_address() + Target::bytes(col) + row * Target::LINE, &map,
                                {i32(col), offset, i32(step.head) * steps.head}, page * steps.batch, full,
                                l2_policy(parameters.work.reads_keys_once));
            }
            __syncwarp();
        }
        if (elect_one()) {
            if (warp == 0) full.expect(Target::bytes(COLS));
            full.arrive_for(WARP_SIZE);
        }
        __syncwarp();
    }

    template <bool IS_VALUES> DEVICE void load_operand(const Step& step) {
        constexpr u32 COLS = IS_VALUES ? Config::value_size : Config::head_size;
        if (WIDENS && narrow == LAG) {
            wait_for_copies<LAG - 1>();
            widen_oldest();
        }
        stages.operands.wait_until_empty();
        if (step.is_boxed) {
            if constexpr (IS_VALUES) load_boxes<COLS>(parameters.value_map, parameters.value_steps, step);
            else load_boxes<COLS>(parameters.key_map, parameters.key_steps, step);
        } else {
            RowSource source =
                Rows::source(parameters, IS_VALUES ? parameters.value : parameters.key, step.head, step.place);
            rows.template copy<COLS>(parameters, stages.operand_address(), source);
            if constexpr (!WIDENS) stages.operands.full_barrier().arrive_after_copies();
        }
        if constexpr (WIDENS) {
            commit_copies();
            ++narrow;
            have_values = have_values << 1 | IS_VALUES;
        }
        stages.operands.advance();
    }

    // The slot comes free once the consumers have the first keys of the tile before, and the values that follow
    // those. `later_stages` have been started since.
    DEVICE void load_queries(const QueryTile& tile, u32 later_stages) {
        if (WIDENS && narrow > later_stages) {
            wait_for_own_copies();
            NO_UNROLL while (narrow > later_stages)
                widen_oldest();
        }
        stages.queries.wait_until_empty();
        Barrier full = stages.queries.full_barrier();
        if (tile.rows > 0)
            rows.template copy_queries<Config::tile_rows>(
                parameters, tile, 0, stages.query_address(stages.queries.slot));
        full.arrive_after_copies();
        if (rows.thread == 0) {
            tile.store(stages.note(stages.queries.slot));
            full.arrive();
        }
        __syncwarp();
        stages.queries.advance();
    }

    DEVICE void run() {
        const Work& work = parameters.work;
        if (rows.thread == 0) schedule.clear_notes(work);
        Step owed{};
        bool owes = false;
        u32 later_stages = 0;
        NO_UNROLL while (true) {
            QueryTile tile = schedule.next(work, rows.thread == 0).steering();
            if (tile.rows == 0) break;
            i32 entry = rows.look_up(work, tile, tile.key_begin);
            load_queries(tile, later_stages);
            u32 head = uniform(Rows::key_head(work, tile));
            NO_UNROLL for (i32 key = tile.key_begin; key < tile.key_end; key += Config::tile_keys) {
                Step step{rows.place(work, tile, key, entry), head, Rows::Finder::is_boxed(work, tile, key)};
                entry = rows.look_up(work, tile, key + Config::tile_keys);
                load_operand<false>(step);
                if (owes) load_operand<true>(owed);
                owed = step;
                owes = true;
                later_stages = key == tile.key_begin ? 0 : later_stages + 2;
            }
        }
        if (owes) load_operand<true>(owed);
        // Stages are widened as they land, so that the last ones leave little to do.
        NO_UNROLL for (u32 empty_groups = 0; WIDENS && narrow > 0; ++empty_groups) {
            if (narrow + empty_groups >= LAG) {
                wait_for_copies<LAG - 1>();
                widen_oldest();
            }
            commit_copies();
        }
        load_queries({}, 0);
        wait_for_own_copies();
    }
};
