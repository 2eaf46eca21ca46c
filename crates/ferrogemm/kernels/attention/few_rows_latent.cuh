// Decoding MLA over E4M3, for tiles of at most 16 rows.
//
// No warp could hold all of a tile's queries or results, so each step is divided in three ways. A warp scores 16
// keys over half the columns, takes the softmax of two rows, and sums 64 columns of the results.
#pragma once
#include "attention/few_rows_tiles.cuh"

// Two rows' online softmax over a step's 64 keys. Half a warp has each row, and a lane four keys.
template <class Config> struct RowSoftmax {
    static constexpr u32 ROW_LANES = WARP_SIZE / 2, KEYS = Config::tile_keys / ROW_LANES;

    // The keys that the row sees.
    i32 start, end;
    f32 largest = LOWEST, sum = 0.0f;

    DEVICE RowSoftmax(const Work& work, const QueryTile& tile, i32 row)
        : start(Tiles<Config>::window_start(work, tile.reach + Tiles<Config>::token_of(work, tile, row))),
          end(Tiles<Config>::visible_end(work, tile, row)) {}

    static DEVICE u32 first_key() { return lane_index() % ROW_LANES * KEYS; }

    static DEVICE f32 across(f32 value, auto combine) {
        UNROLL for (u32 distance = 1; distance < ROW_LANES; distance *= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        return value;
    }

    // Turns the scores of the step at `key` into weights, and gives the factor that earlier ones shrink by.
    DEVICE f32 weigh(const Work& work, i32 key, f32 (&scores)[KEYS]) {
        f32 top = hidden(), limit = __fadd_rd(largest, work.slack), shrinkage = 1.0f;
        key += first_key();
        UNROLL for (i32 i = 0; i < i32(KEYS); ++i) {
            bool is_seen = key + i < end && (!Config::has_window || key + i >= start);
            scores[i] = is_seen ? adjusted<Config>(scores[i], work) : hidden();
            top = fmaxf(top, scores[i]);
        }
        if (__any_sync(ALL_LANES, top > limit)) {
            top = across(top, [](f32 a, f32 b) { return fmaxf(a, b); });
            f32 updated = top > limit ? top : largest;
            shrinkage = fast_exp2((largest - updated) * work.log2_scale);
            largest = updated;
            sum *= shrinkage;
        }
        UNROLL for (f32& score : scores) {
            score = fast_exp2(__fmaf_rn(score - largest, work.log2_scale, FP16_LOG2_GAIN));
            sum += score;
        }
        return shrinkage;
    }
};

template <class Config> struct FewLatentRows {
    using Noted = NotedTiles<Config>;
    using Own = RowSoftmax<Config>;
    static constexpr u32 WORKERS = Noted::WORKERS, ROWS = Config::tile_rows, GROUPS = Config::tile_keys / MMA_DEPTH;
    using Rows = Gatherer<Config, WORKERS * WARP_SIZE>;
    // Two codes count as one column.
    using Codes = Panels<Config::tile_keys>;
    using Weights = Panels<ROWS>;
    // A warp's share of the pairs of 16 columns, for scores and for results.
    static constexpr u32 PAIRS = Config::head_size / 32 / 2, VALUE_PAIRS = Config::value_size / 32 / WORKERS;
    static_assert(Config::format == FP8 && !Config::is_sparse && WORKERS == 2 * GROUPS && ROWS == 2 * WORKERS
                  && Own::KEYS == 4);

    static constexpr u32 STAGE_BYTES = Codes::bytes(Config::head_size / 2), WEIGHTS = Config::stages * STAGE_BYTES;
    // Each half's scores, padded for the banks' sake. Then each row's shrinkage, and its final softmax.
    static constexpr u32 SCORE_ROW_BYTES = (Config::tile_keys + 8) * sizeof(f32), HALF_BYTES = ROWS * SCORE_ROW_BYTES;
    static constexpr u32 SCORES = WEIGHTS + Weights::PANEL_BYTES, SHRINKAGES = SCORES + 2 * HALF_BYTES;
    static constexpr u32 SOFTMAXES = SHRINKAGES + ROWS * sizeof(f32), NOTED = SHRINKAGES + 1024;
    static_assert(NOTED + Noted::BYTES == Config::shared_bytes);

    u32 shared, warp;
    Noted tiles{shared + NOTED};

    DEVICE u32 own_row() const { return threadIdx.x / Own::ROW_LANES; }

    struct Loader {
        typename Noted::Cursor at;
        i32 entry;
    };

    DEVICE void load_step(const Parameters& parameters, Loader& loader) const {
        const Work& work = parameters.work;
        // What follows from the index would otherwise stay in registers, and spill.
        Rows rows{kept(threadIdx.x)};
        if (loader.at.tile.rows > 0) {
            LatentSource own =
                Rows::latent_source(parameters, rows.place(work, loader.at.tile, loader.at.key, loader.entry));
            typename Rows::Keys copier{rows.thread};
            u32 target = shared + loader.at.stage * STAGE_BYTES;
            u64 policy = l2_policy(work.reads_keys_once);
            copier.template copy<Config::value_size / 2>(target, own.latent, policy);
            copier.template copy<ROPE_SIZE / 2>(target + Codes::bytes(Config::value_size / 2), own.rope, policy);
            loader.at.advance_key(tiles);
            loader.entry = rows.look_up(work, loader.at.tile, loader.at.key);
        }
        commit_copies();
        loader.at.advance_stage();
    }

    // The two halves take every other pair.
    DEVICE void score(u32 keys, const u32 (&queries)[PAIRS][2][4]) const {
        u32 half = warp / GROUPS, group = warp % GROUPS;
        keys += Codes::lane_offset(group * MMA_DEPTH) ^ half * 2 * Codes::CHUNK;
        f32 scores[8] = {};
        UNROLL for (u32 pair = 0; pair < PAIRS; ++pair)
            score_codes<typename Config::Element>(scores, queries[pair], Codes::at_step(keys, 2 * pair));
        u32 target = shared + SCORES + half * HALF_BYTES + lane_row() * SCORE_ROW_BYTES
                     + (group * MMA_DEPTH + lane_col()) * sizeof(f32);
        UNROLL for (u32 i = 0; i < 8; i += 2)
            store_shared(target + value_row(i) * SCORE_ROW_BYTES + value_col(i) * sizeof(f32), scores[i],
                         scores[i + 1]);
    }

    DEVICE void weigh(const Work& work, i32 key, Own& softmax) const {
        u32 source = shared + SCORES + own_row() * SCORE_ROW_BYTES + Own::first_key() * sizeof(f32);
        float4 a = load_shared_f32x4(source), b = load_shared_f32x4(source + HALF_BYTES);
        f32 scores[] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
        f32 shrinkage = softmax.weigh(work, key, scores);
        u64 four = u64(pack_pair<f16>(scores[2], scores[3])) << 32 | pack_pair<f16>(scores[0], scores[1]);
        store_shared_u64(shared + WEIGHTS + Weights::offset(own_row(), Own::first_key() / 8) + lane_index() % 2 * 8,
                         four);
        store_shared(shared + SHRINKAGES + own_row() * sizeof(f32), __float_as_uint(shrinkage));
    }

    DEVICE void add_values(u32 keys, f32 (&totals)[16 * VALUE_PAIRS]) const {
        u32 shrinkages = shared + SHRINKAGES + lane_row() * sizeof(f32);
        Softmax<Config>::shrink(totals, {load_shared_f32(shrinkages), load_shared_f32(shrinkages + 8 * sizeof(f32))});
        keys += Codes::offset(lane_index() % 16, warp * 2 * VALUE_PAIRS + lane_index() / 16);
        UNROLL for (u32 group = 0; group < GROUPS; ++group) {
            u32 weights[4];
            load_matrices(weights, Weights::at_step(shared + WEIGHTS + Weights::lane_offset(0), group));
            UNROLL for (u32 pair = 0; pair < VALUE_PAIRS; ++pair)
                add_codes(totals + 16 * pair, weights, Codes::at_step(keys, pair) + group * MMA_DEPTH * Codes::LINE);
        }
    }

    DEVICE void store(const Work& work, const QueryTile& tile, const Own& softmax,
                      const f32 (&totals)[16 * VALUE_PAIRS]) const {
        f32 sum = Own::across(softmax.sum, [](f32 a, f32 b) { return a + b; });
        store_shared(shared + SOFTMAXES + own_row() * sizeof(float2), softmax.largest, sum);
        sync_warps<WORKERS>();
        UNROLL for (u32 half = 0; half < 2; ++half) {
            i32 row = lane_row() + 8 * half;
            if (row >= tile.rows) continue;
            float2 of_row = load_shared_f32x2(shared + SOFTMAXES + row * sizeof(float2));
            UNROLL for (u32 sixteen = 0; sixteen < 2 * VALUE_PAIRS; ++sixteen) {
                float4 four = neighbours(totals, sixteen, half);
                Merged merged{of_row.x, of_row.y, {four.x, four.y, four.z, four.w}};
                merged.scale(1.0f / (1 << FP16_LOG2_GAIN));
                merged.template store<Config>(
                    work, tile, row, (warp * 2 * VALUE_PAIRS + sixteen) * 16 + 2 * lane_col());
            }
        }
        __syncwarp();
    }

    DEVICE void attend(const Parameters& parameters) const {
        const Work& work = parameters.work;
        Loader loader{typename Noted::Cursor(tiles)};
        loader.entry = Rows{threadIdx.x}.look_up(work, loader.at.tile, loader.at.key);
        NO_UNROLL for (u32 ahead = 1; ahead < Config::stages; ++ahead)
            load_step(parameters, loader);
        wait_for_copies<Config::stages - 2>();
        sync_warps<WORKERS>();
        u32 stage = 0;
        NO_UNROLL for (auto ring = tiles.ring();; ring.advance()) {
            QueryTile tile = tiles.wait_for(ring);
            if (tile.rows == 0) break;
            u32 queries[PAIRS][2][4];
            UNROLL for (u32 pair = 0; pair < PAIRS; ++pair)
                tiles.load_queries(ring.slot, warp / GROUPS, 2 * pair, queries[pair]);
            ring.release();
            __syncwarp();
            Own softmax(work, tile, own_row());
            f32 totals[16 * VALUE_PAIRS] = {};
            NO_UNROLL for (i32 key = tile.key_begin; key < tile.key_end; key += Config::tile_keys) {
                score(shared + stage * STAGE_BYTES, queries);
                // This frees the stage before, and the next barrier also hands over the stage after.
                sync_warps<WORKERS>();
                load_step(parameters, loader);
                weigh(work, key, softmax);
                wait_for_copies<Config::stages - 2>();
                sync_warps<WORKERS>();
                add_values(shared + stage * STAGE_BYTES, totals);
                stage = stage == Config::stages - 1 ? 0 : stage + 1;
            }
            store(work, tile, softmax, totals);
        }
    }
};

template <class Config> DEVICE void few_latent_rows_attention(const Parameters& parameters) {
    FewLatentRows<Config> block{dynamic_shared_base(), warp_index()};
    if (block.tiles.begin(parameters)) block.attend(parameters);
}
