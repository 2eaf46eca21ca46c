// The shared memory of a GEMM block, and the pipeline of operand stages in it.
#pragma once
#include "ptx/wgmma.cuh"
#include "gemm/scale_entries.cuh"
#include "gemm/sm90/tile_queue.cuh"

// What comes with a slice of four-bit weights.
template <class Config, class S = typename Config::Weights> struct WeightScaleLayout {
    using Scales = EntryLayout<S, typename S::Scale, 0>;
    using ZeroPoints = EntryLayout<S, typename S::ZeroPoint, Scales::END>;
    static_assert(ZeroPoints::END <= Config::scale_word_bytes);
};

template <class Config> struct SharedLayout {
    static constexpr u32 CONSUMER_WARPS = Config::warpgroups * WARPGROUP_WARPS;
    static constexpr u32 A_BYTES = Config::tile_rows * Config::a_line_bytes,
                         B_BYTES = Config::tile_cols * Config::b_lines * LINE_BYTES;
    static constexpr bool RESTATES_COLS = Config::restating_warps > 0,
                          HAS_4_BIT_WEIGHTS = Config::has_4_bit_rows || RESTATES_COLS;
    static constexpr u32 ROW_SCALE_BYTES = round_up(Config::tile_rows / Config::a_scale_span * 4, 16u),
                         COL_SCALE_BYTES = round_up(Config::tile_cols / Config::b_scale_span * 4, 16u);
    // A tile that restates its weights has so many tokens that their scales are best fetched with those of the weights.
    static constexpr bool HAS_EARLY_ROW_SCALES = RESTATES_COLS && Config::a_scales_stages && Config::a_scale_span == 1,
                          COPIES_ROW_SCALES = Config::a_scales_stages && !HAS_EARLY_ROW_SCALES;
    // An operand's scales come with each stage, or once for the tile if they are constant along K.
    static constexpr u32 A_SCALE_BYTES = COPIES_ROW_SCALES * ROW_SCALE_BYTES,
                         B_SCALE_BYTES =
                             Config::b_scales_stages * Config::slices * COL_SCALE_BYTES + Config::note_bytes;
    static constexpr bool HAS_TILE_SCALES = Config::a_scales_tile || Config::b_scales_tile;
    // A lane then reads the scales of four of its columns at once.
    static constexpr bool HAS_COL_SCALES_IN_FOURS = Config::b_scale_span == 1 && Config::tile_cols % 16 == 0;
    // Tokens that are quantized on the way lie along the columns, and bring their own scales.
    static constexpr bool QUANTIZES_TOKENS = Config::quantizer_warps > 0;
    static constexpr bool COPIES_COL_SCALES = Config::b_scales_stages && !QUANTIZES_TOKENS,
                          COPIES_STAGE_SCALES = Config::a_scales_stages || HAS_4_BIT_WEIGHTS || COPIES_COL_SCALES;

    // Swizzled areas come first, since they need 1 KiB alignment.
    static constexpr u32 EPILOGUE = Config::stages * (A_BYTES + B_BYTES);
    static constexpr u32 SCALES = EPILOGUE + CONSUMER_WARPS * Config::epilogue_bytes_per_warp;
    // The scales of four-bit weights arrive some stages early, so each slice has places for two laps of the ring.
    static constexpr u32 SCALE_PLACES = 2 * Config::stages * Config::slices;
    static constexpr u32 SCALE_WORDS = SCALES + Config::stages * (A_SCALE_BYTES + B_SCALE_BYTES);
    static constexpr u32 A_TILE_SCALES = SCALE_WORDS + SCALE_PLACES * Config::scale_word_bytes;
    static constexpr u32 B_TILE_SCALES = A_TILE_SCALES + Config::a_scales_tile * ROW_SCALE_BYTES;
    static constexpr u32 TILE_SCALE_BARRIERS = B_TILE_SCALES + Config::b_scales_tile * COL_SCALE_BYTES;
    static constexpr u32 TILE_QUEUE = TILE_SCALE_BARRIERS + HAS_TILE_SCALES * Ring<1>::BYTES;
    static constexpr u32 TICKET = TILE_QUEUE + TileQueue::BYTES, TICKET_BARRIERS = TICKET + Config::draws_tickets * 16;
    static constexpr bool IS_RELAYED = Config::gathers_tokens || RESTATES_COLS;
    static constexpr u32 RELAY_BARRIERS = TICKET_BARRIERS + Config::draws_tickets * 2 * Barrier::BYTES;
    static constexpr u32 STAGE_BARRIERS = RELAY_BARRIERS + IS_RELAYED * Config::stages * Barrier::BYTES;
    static constexpr u32 EPILOGUE_BARRIERS = STAGE_BARRIERS + Ring<Config::stages>::BYTES;
    static_assert(EPILOGUE_BARRIERS + CONSUMER_WARPS * Barrier::BYTES == Config::shared_bytes);
};

// A stage holds one line along K of every row and column of the tile, with their scales. Under four-bit rows, 16-bit
// columns have two. That is a slice, of which a deep stage holds two.
template <class Config> struct Stages : Ring<Config::stages> {
    using Layout = SharedLayout<Config>;
    // Both blocks of a pair write into each other's stages, so both must free them.
    static constexpr u32 SHARERS = Config::shares_a || Config::shares_b ? 2 : 1;
    static constexpr u32 B_PARTS = 1;

    DEVICE explicit Stages(u32 shared) : Ring<Config::stages>{shared + Layout::STAGE_BARRIERS} {}

    DEVICE void init() const {
        constexpr u32 OF_COPIES = Config::gathers_tokens        ? 1
                                  : Layout::COPIES_STAGE_SCALES ? WARP_SIZE
                                                                : 0,
                      OF_LOADS = 1 + OF_COPIES + Layout::QUANTIZES_TOKENS;
        Ring<Config::stages>::init(
            Layout::RESTATES_COLS ? 1 + Config::restating_warps : OF_LOADS, Layout::CONSUMER_WARPS * SHARERS);
        if constexpr (Layout::IS_RELAYED) {
            UNROLL for (u32 slot = 0; slot < Config::stages; ++slot)
                Barrier{shared() + Layout::RELAY_BARRIERS + slot * Barrier::BYTES}.init(
                    Layout::RESTATES_COLS ? OF_LOADS : WARP_SIZE);
        }
    }

    // Gathered rows arrive here first, since they need a fence before the tensor cores may read them. So do weights
    // that are to be restated, and their stage's scales.
    DEVICE Barrier relay_barrier() const { return {shared() + Layout::RELAY_BARRIERS + this->slot * Barrier::BYTES}; }
    DEVICE Barrier landing_barrier() const { return Layout::RESTATES_COLS ? relay_barrier() : this->full_barrier(); }
    DEVICE Barrier tile_wanted() const { return {shared() + Layout::TICKET_BARRIERS}; }
    DEVICE Barrier ticket_passed() const { return {tile_wanted().address + Barrier::BYTES}; }

    DEVICE void release() const { Ring<Config::stages>::template release<SHARERS>(); }

    DEVICE u32 a() const { return shared() + this->slot * (Layout::A_BYTES + Layout::B_BYTES); }
    DEVICE u32 b() const { return a() + Layout::A_BYTES; }

    DEVICE u32 a_scales() const {
        return shared() + Layout::SCALES + this->slot * (Layout::A_SCALE_BYTES + Layout::B_SCALE_BYTES);
    }

    DEVICE u32 b_scales(u32 slice = 0) const {
        return a_scales() + Layout::A_SCALE_BYTES + slice * Layout::COL_SCALE_BYTES;
    }

    DEVICE u32 scale_words(u32 slices_ahead = 0) const {
        const u32 place = (this->slot + this->parity * Config::stages) * Config::slices + slices_ahead;
        return shared() + Layout::SCALE_WORDS
               + (slices_ahead >= Config::slices && place >= Layout::SCALE_PLACES
                      ? place - Layout::SCALE_PLACES
                      : place)
                     * Config::scale_word_bytes;
    }

    DEVICE u32 early_row_scales(u32 stages_ahead = 0) const {
        return scale_words(stages_ahead) + WeightScaleLayout<Config>::ZeroPoints::END;
    }

    DEVICE u32 shared() const { return this->barriers - Layout::STAGE_BARRIERS; }
};

// Where a stage keeps the scale of a column, or of a block of columns.
template <class Config> DEVICE u32 col_scale_place(u32 col) {
    return SharedLayout<Config>::HAS_COL_SCALES_IN_FOURS
               ? (col & ~0b1110) | (col & 0b110) << 1 | (col & 0b1000) >> 2
               : col;
}

// The product of those scales that count here.
template <bool OF_ROW, bool OF_COL> DEVICE f32 scale_product(f32 row, f32 col) {
    return OF_ROW && OF_COL ? __fmul_rn(row, col) : OF_ROW ? row : OF_COL ? col : 1;
}
