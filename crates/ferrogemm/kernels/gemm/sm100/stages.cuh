// The shared memory and TMEM of a GEMM block, and the pipeline of operand stages in it.
#pragma once
#include "common/tmem_accumulators.cuh"
#include "gemm/sm90/tile_queue.cuh"

// Each epilogue warp takes 16 of a block's 128 rows.
constexpr u32 EPILOGUE_WARPS = 8;

template <class Config> struct BlockLayout {
    // The blocks that one instruction spans. Each holds its own rows of A, and its share of B.
    static constexpr u32 BLOCKS = Config::shares_b ? 2 : 1;
    static constexpr u32 A_BYTES = Config::tile_rows * LINE_BYTES, B_BYTES = Config::tile_cols / BLOCKS * LINE_BYTES;

    // The hardware's scales come in words of four. A line of packed FP4 needs two words.
    static constexpr u32 SCALE_WORDS = is_same<typename Config::Input, e2m1x2> ? 2 : 1;
    static constexpr u32 B_SQUARES = ceil_div(Config::tile_cols, TMEM_LANES);
    static constexpr u32 SQUARES = Config::is_microscaled ? SCALE_WORDS * (1 + B_SQUARES) : 0;

    static DEVICE constexpr u32 scale_bytes(u32 extent, u32 span) {
        if (Config::is_microscaled) return SCALE_WORDS * ceil_div(extent, TMEM_LANES) * ScaleSquare::BYTES;
        return Config::is_promoted ? round_up(extent / span * 4, 16u) : 0;
    }

    static constexpr u32 A_SCALE_BYTES = scale_bytes(Config::tile_rows, Config::a_scale_span);
    static constexpr u32 SCALE_BYTES = A_SCALE_BYTES + scale_bytes(Config::tile_cols, Config::b_scale_span);

    // Swizzled areas come first, since they need 1 KiB alignment.
    static constexpr u32 EPILOGUE = Config::stages * (A_BYTES + B_BYTES);
    static constexpr u32 SCALES = EPILOGUE + EPILOGUE_WARPS * Config::epilogue_bytes_per_warp;
    static constexpr u32 TILE_QUEUE = SCALES + Config::stages * SCALE_BYTES;
    static constexpr u32 STAGE_BARRIERS = TILE_QUEUE + TileQueue::BYTES;
    static constexpr u32 ACCUMULATOR_BARRIERS = STAGE_BARRIERS + Ring<Config::stages>::BYTES;
    static constexpr u32 EPILOGUE_BARRIERS = ACCUMULATOR_BARRIERS + Ring<Config::accumulators>::BYTES;
    static constexpr u32 END_BARRIER = EPILOGUE_BARRIERS + EPILOGUE_WARPS * Barrier::BYTES;
    static constexpr u32 TMEM_ADDRESS = END_BARRIER + Barrier::BYTES;
    static_assert(TMEM_ADDRESS + 8 == Config::shared_bytes && Config::tile_rows == TMEM_LANES);

    // In TMEM each stage has its own scales: nothing orders a copy after earlier products.
    static constexpr u32 FIRST_SCALE_COLUMN = Config::accumulators * Config::tile_cols;
    static constexpr u32 SCALE_COLUMNS = SQUARES * ScaleSquare::COLUMNS;
    static_assert(FIRST_SCALE_COLUMN + Config::stages * SCALE_COLUMNS <= Config::tmem_columns);
};

template <class Config>
using TileSums = Accumulators<Config::accumulators, Config::tile_cols, BlockLayout<Config>::BLOCKS>;

// A stage holds one line along K of the block's rows and columns, with their scales.
template <class Config> struct OperandStages : Ring<Config::stages> {
    using Layout = BlockLayout<Config>;
    // What `load_operands` asks: a block loads only into its own stages, and only its part of B.
    static constexpr u32 SHARERS = 1, B_PARTS = Layout::BLOCKS;

    DEVICE explicit OperandStages(u32 shared) : Ring<Config::stages>{shared + Layout::STAGE_BARRIERS} {}

    // The even block of a pair also waits for word that the odd one's stage is full.
    DEVICE void init() const {
        u32 from_scales = Layout::SCALE_BYTES > 0 ? WARP_SIZE : 0,
            from_peer = Layout::BLOCKS == 2 && cluster_rank() == 0;
        Ring<Config::stages>::init(1 + from_scales + from_peer, 1 + (Config::is_promoted ? EPILOGUE_WARPS : 0));
    }

    DEVICE u32 a() const { return shared() + this->slot * (Layout::A_BYTES + Layout::B_BYTES); }
    DEVICE u32 b() const { return a() + Layout::A_BYTES; }
    DEVICE u32 a_scales() const { return shared() + Layout::SCALES + this->slot * Layout::SCALE_BYTES; }
    DEVICE u32 b_scales() const { return a_scales() + Layout::A_SCALE_BYTES; }
    DEVICE u32 shared() const { return this->barriers - Layout::STAGE_BARRIERS; }
};
