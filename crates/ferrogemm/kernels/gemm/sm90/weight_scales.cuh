// Fetches the scales and any zero points of a tile's four-bit weights, in whole words. They steer the mainloop, so
// dead rows repeat the last live one, and entries past the end of K are cleared.
#pragma once
#include "common/fragment.cuh"
#include "common/ragged_copy.cuh"
#include "ptx/small_copies.cuh"
#include "gemm/sm90/stages.cuh"

template <class Config> struct WeightScaleLoader {
    using Layout = WeightScaleLayout<Config>;
    // A quad takes a row's words for this many slices at once. One word from each of 32 rows would crowd L1.
    static constexpr u32 BATCH = 4, ROWS = WARP_SIZE / BATCH;
    // Restating leaves no time to wait for a batch, so that starts a stage earlier.
    static constexpr bool LEADS = Config::restating_warps > 0;
    static_assert(Config::stages >= BATCH - 1 + LEADS);

    const Parameters& parameters;
    const Tile& tile;

    DEVICE void prefetch() const {
        if (tile.k_count == 0) return;
        NO_UNROLL for (i32 row = lane_index(); row < live_rows(); row += WARP_SIZE)
            prefetch_to_l2(address_of(scales(), row, Layout::Scales::first_word(tile.k_first * Config::slices)));
        __syncwarp();
    }

    // A stage's scales of neighbouring tokens are neighbours already, if they are column-major.
    DEVICE bool batches_tokens() const {
        return SharedLayout<Config>::HAS_EARLY_ROW_SCALES && parameters.a_scales.row_bytes != WORD_BYTES;
    }

    // For each of the tile's stages in turn, before and after its barrier hears of the copies.
    DEVICE void copy(i32 stage, const Stages<Config>& stages) const {
        if (LEADS ? stage == 0 : stage % (BATCH / Config::slices) == 0) copy_batch(stage, 0, stages);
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
        const u32 ahead = lead + lane_index() % BATCH, k = (tile.k_first + stage) * Config::slices + ahead;
        // The second tile of a pair may lie past the last row.
        const bool has_rows = !(Config::shares_a || Config::shares_b) || live_rows() > 0;
        if (has_rows && stage + i32(ahead / Config::slices) < tile.k_count) {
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
            const bool is_past_end = (word > 0 || Config::slices > 1) && left <= 0;
            const u64 source = address_of(words, 0, is_past_end ? 0 : Entries::first_word(k) + word);
            const u32 target = place + Entries::START + word * WORD_BYTES;
            if (left >= i32(WORD_BYTES) && live_rows() == Config::Weights::rows)
                copy_words<Entries::ROW_BYTES>(target, source, words.row_bytes);
            else copy_edge<Entries::ROW_BYTES>(target, source, words.row_bytes, is_past_end ? 0 : left);
        }
    }

    // This warp shares its issue slots with consumers, so the usual case does without clamps and sizes.
    template <u32 ROW_BYTES> static DEVICE void copy_words(u32 target, u64 source, u64 row_step) {
        source += lane_row() * row_step, target += lane_row() * ROW_BYTES;
        _Pragma("unroll 8") for (u32 row = 0; row < Config::Weights::rows; row += ROWS, source += ROWS * row_step)
            copy_word_async(target + row * ROW_BYTES, source);
    }

    template <u32 ROW_BYTES> DEVICE void copy_edge(u32 target, u64 source, u64 row_step, u32 bytes_left) const {
        const u32 last = live_rows() - 1, count = smaller(bytes_left, WORD_BYTES);
        const bool has_last_row = Config::is_swapped ? tile.row + tile.rows == parameters.extents.rows
                                                     : tile.col + tile.cols == parameters.extents.cols;
        // Only in a matrix's last row can a word reach past the tensor.
        const u32 safe_rows = has_last_row && bytes_left < WORD_BYTES ? last : Config::Weights::rows;
        u32 row = lane_row();
        NO_UNROLL for (; row < safe_rows; row += ROWS)
            copy_bytes_of_word_async(target + row * ROW_BYTES, source + smaller(row, last) * row_step, count);
        if (row >= Config::Weights::rows) return;
        NO_UNROLL for (; row < Config::Weights::rows; row += ROWS)
            copy_through_registers<WORD_BYTES>(target + row * ROW_BYTES, source + last * row_step, count);
        release_before_copies_arrive();
    }
};
