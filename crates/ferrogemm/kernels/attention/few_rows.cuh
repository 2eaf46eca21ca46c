// Decoding over E4M3 for tiles of at most 16 rows, with `mma.sync`.
//
// Each warp takes 16 of a step's keys through a pipeline of its own, and widens them in registers. The warps meet
// only to merge their results at the end of a tile. One more warp notes the tiles and fetches their queries.
#pragma once
#include "attention/early_prefetch.cuh"
#include "attention/merged.cuh"
#include "common/ring.cuh"

template <class Config> struct FewRows {
    static constexpr u32 WORKERS = Config::threads / WARP_SIZE - 1, NOTES = Config::stages + 1, MERGED_ROWS = 8;
    struct OfWarp : Config { static constexpr u32 tile_keys = Config::tile_keys / WORKERS; };
    using Element = typename Config::Element;
    using Rows = Gatherer<OfWarp, WARP_SIZE>;
    using Queries = Panels<Config::tile_rows>;
    // Two codes count as one column.
    using Codes = Panels<OfWarp::tile_keys>;
    static constexpr u32 CODE_COLS = Config::head_size / 2, CHUNKS = Config::head_size / MMA_DEPTH;
    static_assert(Config::format == FP8 && Config::head_size == Config::value_size && OfWarp::tile_keys == MMA_DEPTH);

    static constexpr u32 PAIR_BYTES = 2 * Codes::bytes(CODE_COLS), QUERY_BYTES = Queries::bytes(Config::head_size);
    static constexpr u32 QUERIES = WORKERS * Config::stages * PAIR_BYTES, RESULTS = QUERIES + NOTES * QUERY_BYTES;
    // A warp's totals of one row, and then its softmax. The padding keeps two rows in different banks.
    static constexpr u32 TOTAL_BYTES = Config::value_size * sizeof(f32), RESULT_BYTES = TOTAL_BYTES + 64;
    static constexpr u32 FIRST_NOTE = RESULTS + WORKERS * MERGED_ROWS * RESULT_BYTES;
    static constexpr u32 SCRATCH = FIRST_NOTE + NOTES * QueryTile::BYTES,
                         RING = SCRATCH + Schedule<Config>::SCRATCH_BYTES;
    static_assert(RING + Ring<NOTES>::BYTES == Config::shared_bytes);

    u32 shared, warp;

    DEVICE Ring<NOTES> notes() const { return {shared + RING}; }
    DEVICE u32 note(u32 slot) const { return shared + FIRST_NOTE + slot * QueryTile::BYTES; }
    DEVICE u32 queries(u32 slot) const { return shared + QUERIES + slot * QUERY_BYTES; }
    DEVICE u32 pair(u32 stage) const { return shared + (warp * Config::stages + stage) * PAIR_BYTES; }
    DEVICE u32 result(u32 worker, u32 row) const {
        return shared + RESULTS + (worker * MERGED_ROWS + row) * RESULT_BYTES;
    }

    DEVICE void note_tiles(const Parameters& parameters, Schedule<Config> schedule) const {
        if (lane_index() == 0) schedule.clear_notes(parameters.work);
        NO_UNROLL for (auto ring = notes();; ring.advance()) {
            QueryTile tile = schedule.next(parameters.work, lane_index() == 0);
            ring.wait_until_empty();
            __syncwarp();
            if (tile.rows > 0)
                Rows{lane_index()}.template copy_queries<Config::tile_rows>(parameters, tile, 0, queries(ring.slot));
            ring.full_barrier().arrive_after_copies();
            if (lane_index() == 0) {
                tile.store(note(ring.slot));
                ring.full_barrier().arrive();
            }
            if (tile.rows == 0) break;
            Rows::Finder::prefetch_table(parameters.work, tile);
        }
        wait_for_own_copies();
    }

    // Runs some steps ahead of its warp's products, from one tile into the next.
    struct Loader {
        Ring<NOTES> notes;
        QueryTile tile{};
        i32 key, entry;
        u32 head, stage = 0;
    };

    DEVICE void begin_loading(const Work& work, Loader& loader) const {
        loader.notes.wait_until_full();
        loader.tile = QueryTile::load(note(loader.notes.slot)).steering();
        loader.notes.advance();
        loader.key = loader.tile.key_begin;
        loader.head = Rows::key_head(work, loader.tile);
    }

    DEVICE void look_up(const Work& work, Loader& loader) const {
        loader.entry = Rows{lane_index()}.look_up(work, loader.tile, loader.key + warp * OfWarp::tile_keys);
    }

    DEVICE void load_step(const Parameters& parameters, Loader& loader) const {
        if (loader.tile.rows > 0) {
            KeyPlace place = Rows{lane_index()}.place(
                parameters.work, loader.tile, loader.key + warp * OfWarp::tile_keys, loader.entry);
            typename Rows::Keys copier{lane_index()};
            auto copy = [&](const HeadsView& view, u32 target) {
                copier.template copy<CODE_COLS>(
                    target, Rows::source(parameters, view, loader.head, place), Rows::key_policy(parameters));
            };
            copy(parameters.key, pair(loader.stage));
            copy(parameters.value, pair(loader.stage) + PAIR_BYTES / 2);
            loader.key += Config::tile_keys;
            if (loader.key >= loader.tile.key_end) begin_loading(parameters.work, loader);
            look_up(parameters.work, loader);
        }
        commit_copies();
        loader.stage = loader.stage == Config::stages - 1 ? 0 : loader.stage + 1;
    }

    struct Sums {
        Softmax<OfWarp> softmax;
        // Of each 16 columns, the even ones and then the odd ones.
        f32 totals[Config::value_size / 2] = {};
    };

    // A lane's word of a key has four neighbouring columns, so its queries have the same four.
    DEVICE void load_queries(u32 slot, u32 (&words)[CHUNKS][4]) const {
        UNROLL for (u32 half = 0; half < 2; ++half) {
            u32 address = queries(slot) + Queries::offset(lane_row() + 8 * half, lane_col() / 4) + lane_index() % 2 * 8;
            UNROLL for (u32 chunk = 0; chunk < CHUNKS; ++chunk) {
                u64 four = load_shared_u64(Queries::at_step(address, chunk));
                words[chunk][half] = four;
                words[chunk][2 + half] = four >> 32;
            }
        }
    }

    static DEVICE void step(const Work& work, const QueryTile& tile, i32 key, const u32 (&queries)[CHUNKS][4], u32 keys,
                            Sums& sums) {
        f32 scores[8] = {}, shrinkage[2];
        u32 codes[4], weights[4];
        UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk += 2) {
            load_matrices(codes, Codes::at_step(keys, chunk / 2));
            UNROLL for (u32 i = 0; i < 4; ++i)
                warp_mma<Element>(scores + i % 2 * 4, queries[chunk + i / 2], widen_pair<Element>(codes[i], 0),
                                  widen_pair<Element>(codes[i], 1));
        }
        sums.softmax.mask(scores, work, tile, 0, key);
        sums.softmax.raise_maximum_lazily(scores, work.log2_scale, work.slack, shrinkage);
        sums.softmax.shrink(sums.totals, shrinkage);
        sums.softmax.template weigh<FP16_LOG2_GAIN>(scores, work.log2_scale);
        // Values and weights are FP16 whatever the queries are, since E4M3 widens to that most cheaply.
        UNROLL for (u32 i = 0; i < 4; ++i)
            weights[i] = pack_pair<f16>(scores[2 * i], scores[2 * i + 1]);
        UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk += 2) {
            // Each word has two columns of two keys.
            load_matrices_transposed(codes, Codes::at_step(keys + PAIR_BYTES / 2, chunk / 2));
            UNROLL for (u32& word : codes)
                word = __byte_perm(word, 0, 0x3120);
            UNROLL for (u32 i = 0; i < 4; ++i)
                warp_mma<f16>(sums.totals + 8 * chunk + 4 * i, weights, widen_pair<f16>(codes[i / 2 * 2], i % 2),
                              widen_pair<f16>(codes[i / 2 * 2 + 1], i % 2));
        }
    }

    DEVICE void merge(const Work& work, const QueryTile& tile, const Sums& sums) const {
        constexpr u32 ROW_UNITS = Config::value_size / 4;
        auto softmax = sums.softmax.summed();
        UNROLL for (u32 half = 0; half < 2; ++half) {
            i32 rows = tile.rows - MERGED_ROWS * half;
            if (rows <= 0) return;
            sync_warps<WORKERS>();
            if (i32(lane_row()) < rows) {
                u32 target = result(warp, lane_row());
                UNROLL for (u32 chunk = 0; chunk < CHUNKS; ++chunk) {
                    const f32* own = sums.totals + 8 * chunk + 2 * half;
                    store_shared(target + (chunk * MMA_DEPTH + 2 * lane_col()) * sizeof(f32),
                                 float4{own[0], own[4], own[1], own[5]});
                }
                store_shared(target + TOTAL_BYTES, softmax.largest[half], softmax.sum[half]);
            }
            __syncwarp();
            sync_warps<WORKERS>();
            static_assert(MERGED_ROWS * ROW_UNITS <= WORKERS * WARP_SIZE);
            u32 row = threadIdx.x / ROW_UNITS, col = threadIdx.x % ROW_UNITS * 4;
            if (i32(row) < smaller<i32>(rows, MERGED_ROWS)) {
                Merged merged, of_workers[WORKERS];
                UNROLL for (u32 worker = 0; worker < WORKERS; ++worker) {
                    float2 of_row = load_shared_f32x2(result(worker, row) + TOTAL_BYTES);
                    float4 totals = load_shared_f32x4(result(worker, row) + col * sizeof(f32));
                    of_workers[worker] = {of_row.x, of_row.y, {totals.x, totals.y, totals.z, totals.w}};
                }
                merged.add(of_workers, WORKERS, work.log2_scale);
                merged.scale(1.0f / (1 << FP16_LOG2_GAIN));
                merged.template store<Config>(work, tile, row + MERGED_ROWS * half, col);
            }
            __syncwarp();
        }
    }

    DEVICE void attend(const Parameters& parameters) const {
        const Work& work = parameters.work;
        Loader loader{notes()};
        begin_loading(work, loader);
        look_up(work, loader);
        NO_UNROLL for (u32 ahead = 1; ahead < Config::stages; ++ahead)
            load_step(parameters, loader);
        NO_UNROLL for (auto ring = notes();; ring.advance()) {
            ring.wait_until_full();
            QueryTile tile = QueryTile::load(note(ring.slot)).steering();
            if (tile.rows == 0) break;
            u32 words[CHUNKS][4];
            load_queries(ring.slot, words);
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
                    step(work, tile, own_key, words, pair(loader.stage) + Codes::lane_offset(0), sums);
            }
            merge(work, tile, sums);
        }
    }
};

template <class Config> DEVICE void few_rows_attention(const Parameters& parameters) {
    using Block = FewRows<Config>;
    Block block{dynamic_shared_base(), warp_index()};
    if (threadIdx.x == 0) block.notes().init(WARP_SIZE + 1, Block::WORKERS);
    __syncwarp();
    Schedule<Config> schedule = begin_gathering<Config>(parameters, block.shared + Block::SCRATCH);
    __syncthreads();
    if (block.warp == Block::WORKERS) block.note_tiles(parameters, schedule);
    else block.attend(parameters);
}
