// Fills the slots of Hopper's latent kernel. The adders are the last to use a slot, so they refill it themselves,
// while their next products run. To keep that short, they find the keys of eight steps at a time.
#pragma once
#include "attention/latent_stages.cuh"

template <class Config> struct LatentLoader {
    using Stages = LatentStages<Config>;
    using Rows = typename Stages::Rows;
    // E4M3 is widened this many slots before the adders come to it.
    static constexpr u32 LEAD = 3;
    // Widening to BF16 leaves registers for one chunk fewer.
    static constexpr u32 LOADS_AHEAD = is_same<typename Config::Multiplicand, f16> ? 3 : 2;
    static constexpr u32 TURNS = Rows::Keys::MEMBERS;
    // In place of an address, marks a step that TMA fetches.
    static constexpr u32 BOXED = 2;
    static constexpr bool HAS_BOXES = !Stages::WIDENS && !Config::is_sparse;
    static_assert(Rows::Keys::PASSES == 1);

    // The tiles begun, and the steps of the last: its slots of queries count as negative.
    u32 tiles = 0;
    i32 step = 0, steps = 0;
    i32 entry = 0;
    // From the newest slot on, whether each has E4M3.
    u32 are_narrow = 0;

    u32 thread;

    // For the rarer steps and for each tile. What follows from the thread's index would otherwise be kept, and spill.
    static DEVICE Rows rows_anew() { return {kept(threadIdx.x - WARPGROUP_WARPS * WARP_SIZE)}; }
    DEVICE void forget_addresses() { thread = rows_anew().thread; }

    DEVICE Rows rows() const { return {thread}; }
    static DEVICE u32 source_address(Stages stages, u32 thread) {
        return stages.shared + Stages::SOURCES + thread * Stages::SOURCE_BYTES;
    }

    // The first key of this thread's step, of the eight from `first_step` on.
    static DEVICE i32 own_step_key(Rows rows, const QueryTile& tile, i32 first_step) {
        return tile.key_begin + (first_step + rows.thread % TURNS) * Config::tile_keys;
    }

    DEVICE void begin_tile(const Work& work, Stages stages) {
        stages.note_ring(tiles).wait_until_full();
        QueryTile tile = QueryTile::load(stages.note(tiles));
        if (uniform(tile.rows) == 0) return;
        ++tiles;
        step = -i32(Stages::QUERY_SLOTS);
        steps = uniform(ceil_div<u32>(tile.key_end - tile.key_begin, Config::tile_keys));
        Rows rows = rows_anew();
        entry = rows.look_up(work, tile, own_step_key(rows, tile, 0));
    }

    DEVICE void find_sources(const Parameters& parameters, Stages stages) {
        const Work& work = parameters.work;
        QueryTile tile = QueryTile::load(stages.note(tiles - 1));
        Rows rows = rows_anew();
        i32 key = own_step_key(rows, tile, step);
        KeyPlace place = rows.place(work, tile, key, entry);
        LatentSource own = Rows::latent_source(parameters, place);
        if (Rows::Finder::is_boxed(work, tile, key))
            own = {{BOXED}, {u64(place.page) << 32 | (place.offset - rows.thread / TURNS)}};
        u32 address = source_address(stages, rows.thread);
        if constexpr (Config::format == SCALED_FP8) store_shared_u64(address, own.latent.bits);
        else store_shared_u64x2(address, own.latent.bits, own.rope.bits);
        entry = rows.look_up(work, tile, key + TURNS * Config::tile_keys);
        __syncwarp();
    }

    // The map of the latent values has their panels where others have heads.
    static DEVICE void load_boxes(const Parameters& parameters, u32 page, i32 offset, u32 target, Barrier full) {
        u64 policy = l2_policy(parameters.work.reads_keys_once);
        full.expect(Stages::SLOT_BYTES);
        tma_load_4d(target, &parameters.key_map, {0, offset, 0}, page * parameters.key_steps.batch, full, policy);
        tma_load_4d(target + Rows::ROPE, &parameters.value_map, {0, offset, 0}, page * parameters.value_steps.batch,
                    full, policy);
    }

    DEVICE void load_keys(const Parameters& parameters, Stages stages, u32 slot, Barrier full) {
        u32 turn = u32(step) % TURNS;
        if (turn == 0) find_sources(parameters, stages);
        u32 address = source_address(stages, rows().thread / TURNS * TURNS + turn);
        LatentSource own{};
        if constexpr (Config::format == SCALED_FP8) {
            own.latent = {load_shared_u64(address)};
        } else {
            ulonglong2 both = load_shared_u64x2(address);
            own = {{both.x}, {both.y}};
        }
        if (HAS_BOXES && __any_sync(ALL_LANES, own.latent.bits & BOXED)) {
            if (rows().thread == turn * WARP_SIZE)
                load_boxes(parameters, own.rope.bits >> 32, own.rope.bits, stages.slot(slot), full);
            if (lane_index() == 0) full.arrive_for(WARP_SIZE);
        } else {
            rows().copy_latent(parameters, own, stages.slot(slot), stages.scales(slot));
            if constexpr (!Stages::WIDENS) full.arrive_after_copies();
        }
        __syncwarp();
    }

    DEVICE void refill(const Parameters& parameters, Stages stages, u32 slot) {
        Barrier full = stages.full_barrier(slot);
        if (step == steps) begin_tile(parameters.work, stages);
        are_narrow <<= 1;
        if (step < 0) {
            i32 row = (step++ + Stages::QUERY_SLOTS) * Config::tile_keys;
            rows_anew().template copy_queries<Config::tile_keys>(
                parameters, QueryTile::load(stages.note(tiles - 1)), row, stages.slot(slot));
            if constexpr (!Stages::WIDENS) full.arrive_after_copies();
        } else if (step < steps) {
            load_keys(parameters, stages, slot, full);
            are_narrow |= 1;
            ++step;
        }
        if constexpr (Stages::WIDENS) commit_copies();
    }

    // For a slot after which `LATER` others have been started.
    template <u32 LATER> DEVICE void widen(Stages stages, u32 slot) const {
        if constexpr (Stages::WIDENS) {
            wait_for_copies<LATER>();
            if (are_narrow >> LATER & 1)
                rows().template widen_latent<LOADS_AHEAD>(stages.slot(slot), stages.scales(slot));
            __syncwarp();
            stages.full_barrier(slot).arrive_if(lane_index() == 0);
        }
    }

    // For each slot in turn, once all adders are done with the one before.
    DEVICE void pass(const Parameters& parameters, Stages stages, u32 slot) {
        refill(parameters, stages, (slot == 0 ? Stages::SLOTS : slot) - 1);
        widen<Stages::SLOTS - 1 - LEAD>(stages, slot + LEAD - (slot + LEAD < Stages::SLOTS ? 0 : Stages::SLOTS));
    }

    DEVICE void begin(const Parameters& parameters, Stages stages) {
        forget_addresses();
        NO_UNROLL for (u32 slot = 0; slot < Stages::SLOTS - 1; ++slot)
            refill(parameters, stages, slot);
        static_assert(LEAD == 3);
        widen<Stages::SLOTS - 2>(stages, 0);
        widen<Stages::SLOTS - 3>(stages, 1);
        widen<Stages::SLOTS - 4>(stages, 2);
    }
};
