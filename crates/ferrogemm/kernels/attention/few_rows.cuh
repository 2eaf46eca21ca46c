// Decoding GQA over E4M3, for tiles of at most 16 rows.
//
// Each warp takes 16 of a step's keys through a pipeline of its own. The warps meet only to merge their results at
// the end of a tile.
#pragma once
#include "attention/few_rows_tiles.cuh"
#include "attention/stored_result.cuh"

template <class Config> struct FewRows {
    using Noted = NotedTiles<Config>;
    static constexpr u32 WORKERS = Noted::WORKERS, MERGED_ROWS = 8;
    struct OfWarp : Config { static constexpr u32 tile_keys = Config::tile_keys / WORKERS; };
    using Rows = Gatherer<OfWarp, WARP_SIZE>;
    // Two codes count as one column.
    using Codes = Panels<OfWarp::tile_keys>;
    static constexpr u32 CODE_COLS = Config::head_size / 2, CHUNKS = Config::head_size / MMA_DEPTH, PAIRS = CHUNKS / 2;
    static_assert(Config::format == FP8 && Config::head_size == Config::value_size && OfWarp::tile_keys == MMA_DEPTH);

    static constexpr u32 OPERAND_BYTES = Codes::bytes(CODE_COLS),
                         RESULTS = WORKERS * Config::stages * 2 * OPERAND_BYTES;
    using Result = StoredResult<Config>;
    static constexpr u32 NOTED = RESULTS + WORKERS * MERGED_ROWS * Result::BYTES;
    static_assert(NOTED + Noted::BYTES == Config::shared_bytes);

    u32 shared, warp;
    Noted tiles{shared + NOTED};

    // The values follow.
    DEVICE u32 keys(u32 stage) const { return shared + (warp * Config::stages + stage) * 2 * OPERAND_BYTES; }
    DEVICE Result result(u32 worker, u32 row) const {
        return {shared + RESULTS + (worker * MERGED_ROWS + row) * Result::BYTES};
    }

    struct Loader {
        typename Noted::Cursor at;
        i32 entry;
        u32 head;
    };

    DEVICE void look_up(const Work& work, Loader& loader) const {
        loader.entry = Rows{lane_index()}.look_up(work, loader.at.tile, loader.at.key + warp * OfWarp::tile_keys);
    }

    DEVICE void load_step(const Parameters& parameters, Loader& loader) const {
        const Work& work = parameters.work;
        if (loader.at.tile.rows > 0) {
            KeyPlace place =
                Rows{lane_index()}.place(work, loader.at.tile, loader.at.key + warp * OfWarp::tile_keys, loader.entry);
            typename Rows::Keys copier{lane_index()};
            auto copy = [&](const HeadsView& view, u32 target) {
                copier.template copy<CODE_COLS>(
                    target, Rows::source(parameters, view, loader.head, place), Rows::key_policy(parameters));
            };
            copy(parameters.key, keys(loader.at.stage));
            copy(parameters.value, keys(loader.at.stage) + OPERAND_BYTES);
            if (loader.at.advance_key(tiles)) loader.head = Rows::key_head(work, loader.at.tile);
            look_up(work, loader);
        }
        commit_copies();
        loader.at.advance_stage();
    }

    struct Sums {
        Softmax<OfWarp> softmax;
        f32 totals[Config::value_size / 2] = {};
    };

    static DEVICE void step(const Work& work, const QueryTile& tile, i32 key, const u32 (&queries)[PAIRS][2][4],
                            u32 keys, Sums& sums) {
        f32 scores[8] = {}, shrinkage[2];
        UNROLL for (u32 pair = 0; pair < PAIRS; ++pair)
            score_codes<typename Config::Element>(scores, queries[pair], Codes::at_step(keys, pair));
        sums.softmax.mask(scores, work, tile, 0, key);
        sums.softmax.raise_maximum_lazily(scores, work.log2_scale, work.slack, shrinkage);
        sums.softmax.shrink(sums.totals, shrinkage);
        sums.softmax.template weigh<FP16_LOG2_GAIN>(scores, work.log2_scale);
        u32 weights[4];
        UNROLL for (u32 i = 0; i < 4; ++i)
            weights[i] = pack_pair<f16>(scores[2 * i], scores[2 * i + 1]);
        UNROLL for (u32 pair = 0; pair < PAIRS; ++pair)
            add_codes(sums.totals + 16 * pair, weights, Codes::at_step(keys + OPERAND_BYTES, pair));
    }

    DEVICE void merge(const Work& work, const QueryTile& tile, const Sums& sums) const {
        auto softmax = sums.softmax.summed();
        UNROLL for (u32 half = 0; half < 2; ++half) {
            i32 rows = tile.rows - MERGED_ROWS * half;
            if (rows <= 0) return;
            sync_warps<WORKERS>();
            if (i32(lane_row()) < rows) {
                Result target = result(warp, lane_row());
                UNROLL for (u32 chunk = 0; chunk < CHUNKS; ++chunk) {
                    store_shared(target.totals(chunk * MMA_DEPTH + 2 * lane_col()),
                                 neighbours(sums.totals, chunk, half));
                }
                store_shared(target.softmax(), softmax.largest[half], softmax.sum[half]);
            }
            __syncwarp();
            sync_warps<WORKERS>();
            static_assert(MERGED_ROWS * Result::UNITS <= WORKERS * WARP_SIZE);
            u32 row = threadIdx.x / Result::UNITS, col = threadIdx.x % Result::UNITS * 4;
            if (i32(row) < smaller<i32>(rows, MERGED_ROWS)) {
                Merged merged = Result::template merged<WORKERS>(WORKERS, col, work.log2_scale, [&](u32 worker) {
                    return result(worker, row);
                });
                merged.scale(1.0f / (1 << FP16_LOG2_GAIN));
                merged.template store<Config>(work, tile, row + MERGED_ROWS * half, col);
            }
            __syncwarp();
        }
    }

    DEVICE void attend(const Parameters& parameters) const {
        const Work& work = parameters.work;
        Loader loader{typename Noted::Cursor(tiles)};
        loader.head = Rows::key_head(work, loader.at.tile);
        look_up(work, loader);
        NO_UNROLL for (u32 ahead = 1; ahead < Config::stages; ++ahead)
            load_step(parameters, loader);
        NO_UNROLL for (auto ring = tiles.ring();; ring.advance()) {
            QueryTile tile = tiles.wait_for(ring);
            if (tile.rows == 0) break;
            u32 queries[PAIRS][2][4];
            UNROLL for (u32 pair = 0; pair < PAIRS; ++pair)
                tiles.load_queries(ring.slot, 0, pair, queries[pair]);
            ring.release();
            Sums sums;
            NO_UNROLL for (i32 key = tile.key_begin; key < tile.key_end; key += Config::tile_keys) {
                __syncwarp();
                load_step(parameters, loader);
                wait_for_copies<Config::stages - 1>();
                __syncwarp();
                // The loader has come round to the oldest stage.
                i32 own_key = key + warp * OfWarp::tile_keys;
                if (own_key < tile.key_end)
                    step(work, tile, own_key, queries, keys(loader.at.stage) + Codes::lane_offset(0), sums);
            }
            merge(work, tile, sums);
        }
    }
};

template <class Config> DEVICE void few_rows_attention(const Parameters& parameters) {
    FewRows<Config> block{dynamic_shared_base(), warp_index()};
    if (block.tiles.begin(parameters)) block.attend(parameters);
}
