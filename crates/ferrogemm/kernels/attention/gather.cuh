// Finds the rows of a tile's queries, keys and values, wherever they lie, and brings them to shared memory.
#pragma once
#include "attention/row_copier.cuh"
#include "attention/tile.cuh"
#include "ptx/small_copies.cuh"
#include "ptx/tma.cuh"

enum CacheFormat : u32 { PLAIN, FP8, SCALED_FP8 };
constexpr u32 ROPE_SIZE = 64;

struct KeyPlace {
    bool is_live;
    u32 page, offset;
};

struct LatentSource { RowSource latent, rope; };

template <class Config> struct KeyFinder {
    static DEVICE bool is_paged(const Work& work) { return Config::is_latent || work.pages.table != 0; }

    // Pages that no query sees may have been given away.
    static DEVICE bool is_seen(const Work& work, const QueryTile& tile, i32 key) {
        return key < tile.keys && (!Config::has_window || key >= Tiles<Config>::window_start(work, tile.reach));
    }

    // Whether TMA can fetch a step: its pages are large enough, and it has no slot that might hold anything.
    static DEVICE bool is_boxed(const Work& work, const QueryTile& tile, i32 key) {
        return Config::format == PLAIN && !Config::is_sparse && work.box_rows > 0 && is_seen(work, tile, key)
               && tile.keys - key >= i32(Config::tile_keys);
    }

    static DEVICE u64 listed_at(const Work& work, const QueryTile& tile, i32 key) {
        u32 entry = Config::is_sparse ? key : tile.first_key + u32(key) / work.pages.size;
        return entry_address(work.pages, tile.batch, entry);
    }

    // What the table has for a key. It is read a step early, and nothing waits for it until `place`.
    template <class Volatility = Settled> static DEVICE i32 look_up(const Work& work, const QueryTile& tile, i32 key) {
        bool is_listed = is_paged(work) && is_seen(work, tile, key);
        return is_listed ? read_index<Volatility, i32>(listed_at(work, tile, key)) : -1;
    }

    static DEVICE bool is_slot(const Work& work, i32 entry) {
        return u32(entry) < work.pages.count * work.pages.size.value;
    }

    static DEVICE KeyPlace place(const Work& work, const QueryTile& tile, i32 key, i32 entry) {
        const PageList& pages = work.pages;
        u32 position = Config::is_sparse ? entry : key, whole = position / pages.size;
        KeyPlace place{is_seen(work, tile, key), u32(tile.batch), u32(tile.first_key + key)};
        if (is_paged(work)) {
            place.page = Config::is_sparse ? whole : clamped_page(pages, entry);
            place.offset = position - whole * pages.size.value;
        }
        if constexpr (Config::is_sparse) place.is_live = is_slot(work, entry);
        return place;
    }

    // One warp asks for the start of a tile's table, which its steps would otherwise wait for line by line.
    static DEVICE void prefetch_table(const Work& work, const QueryTile& tile) {
        u64 step = Config::is_sparse ? WARP_SIZE : WARP_SIZE * u64(work.pages.size.value);
        NO_UNROLL for (u32 line = lane_index(); line < 2 * WARP_SIZE; line += WARP_SIZE) {
            u64 key = tile.key_begin + line * step;
            if (is_paged(work) && tile.rows > 0 && key < smaller(tile.key_end, tile.keys))
                prefetch_to_l2(listed_at(work, tile, key));
        }
    }
};

template <class Config, u32 THREADS> struct Gatherer {
    using Element = typename Config::Multiplicand;
    using Finder = KeyFinder<Config>;
    using Keys = RowCopier<Config::tile_keys, THREADS>;
    static constexpr bool IS_FP8 = Config::format != PLAIN;
    static constexpr u32 KEY_COLS = Config::head_size - Config::is_latent * ROPE_SIZE;
    static constexpr u32 ROPE = Panels<Config::tile_keys>::bytes(KEY_COLS);
    // The scales of one key, and of a tile.
    static constexpr u32 KEY_SCALE_BYTES = 16,
                         SCALE_BYTES = Config::format == SCALED_FP8 ? Config::tile_keys * KEY_SCALE_BYTES : 0;

    u32 thread;

    // `ROWS` of the tile's, from `first_row` on.
    template <u32 ROWS>
    DEVICE void copy_queries(const Parameters& parameters, const QueryTile& tile, i32 first_row, u32 target) const {
        RowCopier<ROWS, THREADS> copier{thread};
        i32 row = first_row + copier.own_row();
        QueryRow at = Tiles<Config>::locate(parameters.work, tile, row);
        auto source = [&](const HeadsView& view) {
            return RowSource::of(row < tile.rows, row_address(view, tile.batch, at.head, at.token),
                                 parameters.query.address);
        };
        copier.template copy<KEY_COLS>(target, source(parameters.query), UsualPolicy{});
        if constexpr (Config::is_latent)
            copier.template copy<ROPE_SIZE>(
                target + Panels<ROWS>::bytes(KEY_COLS), source(parameters.query_rope), UsualPolicy{});
    }

    // For the step that starts at `key`.
    DEVICE i32 look_up(const Work& work, const QueryTile& tile, i32 key) const {
        return Finder::look_up(work, tile, key + Keys{thread}.own_row());
    }

    DEVICE KeyPlace place(const Work& work, const QueryTile& tile, i32 key, i32 entry) const {
        return Finder::place(work, tile, key + Keys{thread}.own_row(), entry);
    }

    // GQA: a group of query heads shares one head of keys and values.
    static DEVICE u32 key_head(const Work& work, const QueryTile& tile) {
        return Config::is_latent ? 0 : u32(tile.head) / work.group;
    }

    static DEVICE RowSource source(const Parameters& parameters, const HeadsView& view, u32 head, KeyPlace place) {
        return RowSource::of(place.is_live, row_address(view, place.page, head, place.offset),
                             parameters.query.address);
    }

    // Keys that are read once should leave the page table and the queries in L2. Where issuing the copies sets the
    // pace, that is not worth the shuffle it takes.
    static DEVICE auto key_policy(const Parameters& parameters) {
        if constexpr (Config::tile_rows > 64 || (Config::is_latent && (IS_FP8 || Config::is_sparse)))
            return UsualPolicy{};
        else return l2_policy(parameters.work.reads_keys_once);
    }

    template <u32 COLS> DEVICE void copy(const Parameters& parameters, u32 target, RowSource own) const {
        Keys{thread}.template copy<COLS, IS_FP8>(target, own, key_policy(parameters));
    }

    template <u32 COLS, u32 AHEAD> DEVICE void widen(u32 target) const {
        if constexpr (IS_FP8) {
            __syncwarp();
            Keys{thread}.template widen<COLS, AHEAD>(target, [](u32, u32) { return Widening<Element>{}; });
        }
    }

    static DEVICE LatentSource latent_source(const Parameters& parameters, KeyPlace place) {
        return {source(parameters, parameters.key, 0, place), source(parameters, parameters.key_rope, 0, place)};
    }

    DEVICE void copy_latent(const Parameters& parameters, LatentSource own, u32 target, u32 scales) const {
        Keys copier{thread};
        copy<KEY_COLS>(parameters, target, own.latent);
        if constexpr (Config::format == SCALED_FP8) {
            scales += copier.own_row() * KEY_SCALE_BYTES;
            if (copier.member() < Keys::PASSES)
                copy_vector_unless_dead_async(
                    !own.latent.is_live(), scales, own.latent.address() + KEY_COLS, UsualPolicy{});
            own.rope = {own.latent.bits + KEY_COLS + KEY_SCALE_BYTES};
        }
        copier.template copy<ROPE_SIZE, Config::format == FP8>(target + ROPE, own.rope, key_policy(parameters));
    }

    template <u32 AHEAD> DEVICE void widen_latent(u32 target, u32 scales) const {
        if constexpr (Config::format != SCALED_FP8) {
            widen<Config::head_size, AHEAD>(target);
        } else {
            __syncwarp();
            Keys{thread}.template widen<KEY_COLS, AHEAD>(target, [&](u32 row, u32 group) {
                return ScaledWidening<Element>{load_shared_f32(scales + row * KEY_SCALE_BYTES + group * sizeof(f32))};
            });
        }
    }
};
