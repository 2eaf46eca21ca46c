// Fetches the scales and any zero points of a tile's four-bit weights, in whole words. They steer the mainloop, so
// dead rows repeat the last live one, and entries past the end of K are cleared.
#pragma once
#include "common/fragment.cuh"
#include "common/strided.cuh"
#include "ptx/small_copies.cuh"
#include "gemm/sm90/stages.cuh"

template <class Config> struct WeightScaleLoader {
    using Layout = WeightScaleLayout<Config>;
    // A quad takes a row's words for this many stages at once. One word from each of 32 rows would crowd L1.
    static constexpr u32 BATCH = 4, ROWS = WARP_SIZE / BATCH;
    // Restating leaves no time to wait for a batch, so that starts a stage earlier.
    static constexpr bool LEADS = Config::restating_warps > 0;
    static_assert(Config::stages >= BATCH - 1 + LEADS);

    const Parameters& parameters;
    const Tile& tile;

    DEVICE void prefetch() const {
        if (tile.k_count == 0) return;
        NO_UNROLL for (i32 row = lane_index(); row < live_rows(); row += WARP_SIZE)
            prefetch_to_l2(address_of(scales(), row, Layout::Scales::first_word(tile.k_first)));
        __syncwarp();
    }

    // A stage's scales of neighbouring tokens are neighbours already, if they are column-major.
    DEVICE bool batches_tokens() const {
        return SharedLayout<Config>::HAS_EARLY_ROW_SCALES && parameters.a_scales.row_bytes != WORD_BYTES;
    }

    // For each of the tile's stages in turn, before and after its barrier hears of the copies.
    DEVICE void copy(i32 stage, const Stages<Config>& stages) const {
        if (LEADS ? stage == 0 : stage % BATCH == 0) copy_batch(stage, 0, stages);
        // These catch up with their first turns below.
        if (stage == 0 && batches_tokens()) {
            NO_UNROLL for (u32 turn = lane_index() % BATCH; turn < BATCH; ++turn)
                copy_of_tokens(turn, 0, lane_index() % BATCH, stages);
        }
        __syncwarp();
    }

    DEVICE void copy_ahead(i32 stage, const Stages<Config>& stages) const {
        if constexpr (LEADS) {
            if (stage % BATCH == BATCH - 1) copy_batch(stage, 1, stages);
            if (batches_tokens()) copy_of_tokens(stage % BATCH, stage, 1 + lane_index() % BATCH, stages);
            __syncwarp();
        }
    }

private:
    DEVICE void copy_batch(i32 stage, u32 lead, const Stages<Config>& stages) const {
        const u32 ahead = lead + lane_index() % BATCH, k = tile.k_first + stage + ahead;
        // The second tile of a pair may lie past the last row.
        const bool has_rows = !(Config::shares_a || Config::shares_b) || live_rows() > 0;
        if (has_rows && stage + i32(ahead) < tile.k_count) {
            copy_entries<typename Layout::Scales>(scales(), k, stages.scale_words(ahead));
            copy_entries<typename Layout::ZeroPoints>(parameters.b_scales, k, stages.scale_words(ahead));
        }
    }

    DEVICE const Strided& scales() const {
        if constexpr (Config::is_swapped) return parameters.a_scales;
        else return parameters.b_scales;
    }

    DEVICE i32 live_rows() const { return Config::is_swapped ? tile.rows : tile.cols; }

    DEVICE u64 address_of(const Strided& words, u32 row, u32 word) const {
        return Config::is_swapped ? byte_address(words, tile.a_batch, tile.row + row, word)
                                  : byte_address(words, tile.b_batch, tile.col + row, word);
    }

    // The tokens take turns, eight at a time, so that no stage waits for a whole batch of them.
    DEVICE void copy_of_tokens(u32 turn, i32 stage, u32 ahead, const Stages<Config>& stages) const {
        if (stage + i32(ahead) >= tile.k_count) return;
        constexpr u32 STEP = BATCH * ROWS;
        const u32 first = turn * ROWS + lane_row(), place = stages.early_row_scales(ahead);
        u64 source = byte_address(parameters.a_scales, tile.a_batch, tile.row + first, tile.k_first + stage + ahead);
        _Pragma("unroll 4") for (i32 row = first; row < tile.rows;
                                 row += STEP, source += STEP * parameters.a_scales.row_bytes)
            copy_word_async(place + row * WORD_BYTES, source);
    }

    template <class Entries> DEVICE void copy_entries(const Strided& words, u32 k, u32 place) const {
        const i32 row_bytes = ceil_div(parameters.k, Config::Weights::k_per_scale) * sizeof(typename Entries::Entry);
        UNROLL for (u32 word = 0; word != Entries::ROW_WORDS; ++word) {
            const i32 left = row_bytes - (Entries::first_word(k) + word) * WORD_BYTES;
            const bool is_past_end = word > 0 && left <= 0;
            const u64 source = address_of(words, 0, Entries::first_word(k) + (is_past_end ? 0 : word));
            const u32 count = is_past_end ? 0 : smaller<u32>(left, WORD_BYTES);
            _Pragma("unroll 4") for (u32 first = 0; first < Config::Weights::rows; first += ROWS) {
                const u32 row = first + lane_row();
                copy_bytes_of_word_async(place + Entries::START + row * Entries::ROW_BYTES + word * WORD_BYTES,
                                         source + smaller<u32>(row, live_rows() - 1) * words.row_bytes, count);
            }
        }
    }
};
