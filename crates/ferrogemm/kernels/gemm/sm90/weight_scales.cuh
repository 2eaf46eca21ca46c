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
    static_assert(Config::stages >= BATCH - 1);

    const Parameters& parameters;
    const Tile& tile;

    DEVICE void prefetch() const {
        if (tile.k_count == 0) return;
        NO_UNROLL for (i32 row = lane_index(); row < live_rows(); row += WARP_SIZE)
            prefetch_to_l2(address_of(scales(), row, Layout::Scales::first_word(tile.k_first)));
        __syncwarp();
    }

    // A stage's scales of neighbouring tokens are neighbours already, if they are column-major.
    DEVICE bool batches_tokens() const { return parameters.a_scales.row_bytes != WORD_BYTES; }

    // For each of the tile's stages in turn.
    DEVICE void copy(i32 stage, const Stages<Config>& stages) const {
        const u32 ahead = lane_index() % BATCH, k = tile.k_first + stage + ahead;
        // The second tile of a pair may lie past the last row.
        const bool has_rows = !(Config::shares_a || Config::shares_b) || live_rows() > 0;
        if (has_rows && stage % BATCH == 0 && stage + i32(ahead) < tile.k_count) {
            copy_entries<typename Layout::Scales>(scales(), k, stages.scale_words(ahead));
            copy_entries<typename Layout::ZeroPoints>(parameters.b_scales, k, stages.scale_words(ahead));
        }
        if constexpr (SharedLayout<Config>::HAS_EARLY_ROW_SCALES) {
            if (batches_tokens() && stage % BATCH == 0 && stage + i32(ahead) < tile.k_count)
                copy_of_tokens(k, stages.early_row_scales(ahead));
        }
        __syncwarp();
    }

private:
    DEVICE const Strided& scales() const {
        if constexpr (Config::is_swapped) return parameters.a_scales;
        else return parameters.b_scales;
    }

    DEVICE i32 live_rows() const { return Config::is_swapped ? tile.rows : tile.cols; }

    DEVICE u64 address_of(const Strided& words, u32 row, u32 word) const {
        return Config::is_swapped ? byte_address(words, tile.a_batch, tile.row + row, word)
                                  : byte_address(words, tile.b_batch, tile.col + row, word);
    }

    DEVICE void copy_of_tokens(u32 k, u32 place) const {
        u64 source = byte_address(parameters.a_scales, tile.a_batch, tile.row + lane_row(), k);
        _Pragma("unroll 4") for (i32 row = lane_row(); row < tile.rows;
                                 row += ROWS, source += ROWS * parameters.a_scales.row_bytes)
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
