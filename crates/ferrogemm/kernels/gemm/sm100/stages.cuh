// The shared and tensor memory of a GEMM block, and the pipeline of operand stages in it.
#pragma once
#include "common/tmem_accumulators.cuh"
#include "gemm/sm90/tile_queue.cuh"

// Each of the warps that hold results takes 16 of a block's 128 rows.
constexpr u32 RESULT_WARPS = 8;

template <class K> struct BlockLayout {
    // The blocks that one instruction spans. Each holds its own rows of A, and its share of B.
    static constexpr u32 BLOCKS = K::shares_b ? 2 : 1;
    static constexpr u32 A_BYTES = K::tile_rows * LINE_BYTES, B_BYTES = K::tile_cols / BLOCKS * LINE_BYTES;

    // The hardware's scales come in words of four. A line of packed FP4 needs two words.
    static constexpr u32 SCALE_WORDS = is_same<typename K::Input, e2m1x2> ? 2 : 1;
    static constexpr u32 B_SQUARES = ceil_div(K::tile_cols, TENSOR_LANES);
    static constexpr u32 SQUARES = K::is_microscaled ? SCALE_WORDS * (1 + B_SQUARES) : 0;

    static DEVICE constexpr u32 scale_bytes(u32 extent, u32 span) {
        if (K::is_microscaled) return SCALE_WORDS * ceil_div(extent, TENSOR_LANES) * ScaleSquare::BYTES;
        return K::is_promoted ? round_up(extent / span * 4, 16u) : 0;
    }

    static constexpr u32 A_SCALE_BYTES = scale_bytes(K::tile_rows, K::a_scale_span);
    static constexpr u32 SCALE_BYTES = A_SCALE_BYTES + scale_bytes(K::tile_cols, K::b_scale_span);

    // Swizzled areas come first, since they need 1 KiB alignment.
    static constexpr u32 EPILOGUE = K::stages * (A_BYTES + B_BYTES);
    static constexpr u32 SCALES = EPILOGUE + RESULT_WARPS * K::epilogue_bytes_per_warp;
    static constexpr u32 TILE_QUEUE = SCALES + K::stages * SCALE_BYTES;
    static constexpr u32 STAGE_BARRIERS = TILE_QUEUE + TileQueue::BYTES;
    static constexpr u32 ACCUMULATOR_BARRIERS = STAGE_BARRIERS + Ring<K::stages>::BYTES;
    static constexpr u32 EPILOGUE_BARRIERS = ACCUMULATOR_BARRIERS + Ring<K::accumulators>::BYTES;
    static constexpr u32 END_BARRIER = EPILOGUE_BARRIERS + RESULT_WARPS * Barrier::BYTES;
    static constexpr u32 TENSOR_ADDRESS = END_BARRIER + Barrier::BYTES;
    static_assert(TENSOR_ADDRESS + 8 == K::shared_bytes && K::tile_rows == TENSOR_LANES);

    // In tensor memory each stage has its own scales: nothing orders a copy after earlier products.
    static constexpr u32 FIRST_SCALE_COLUMN = K::accumulators * K::tile_cols;
    static constexpr u32 SCALE_COLUMNS = SQUARES * ScaleSquare::COLUMNS;
    static_assert(FIRST_SCALE_COLUMN + K::stages * SCALE_COLUMNS <= K::tensor_columns);
};

template <class K> using TileSums = Accumulators<K::accumulators, K::tile_cols, BlockLayout<K>::BLOCKS>;

// A stage holds one line along K of the block's rows and columns, with their scales.
template <class K> struct OperandStages : Ring<K::stages> {
    using Layout = BlockLayout<K>;
    // What `load_operands` asks: a block loads only into its own stages, and only its part of B.
    static constexpr u32 SHARERS = 1, B_PARTS = Layout::BLOCKS;

    DEVICE explicit OperandStages(u32 shared) : Ring<K::stages>{shared + Layout::STAGE_BARRIERS} {}

    // The even block of a pair also waits for word that the odd one's stage is filled.
    DEVICE void init() const {
        u32 from_scales = Layout::SCALE_BYTES > 0 ? WARP_SIZE : 0, from_peer = Layout::BLOCKS == 2 && cluster_rank() == 0;
        Ring<K::stages>::init(1 + from_scales + from_peer, 1 + (K::is_promoted ? RESULT_WARPS : 0));
    }

    DEVICE u32 a() const { return shared() + this->slot * (Layout::A_BYTES + Layout::B_BYTES); }
    DEVICE u32 b() const { return a() + Layout::A_BYTES; }
    DEVICE u32 a_scales() const { return shared() + Layout::SCALES + this->slot * Layout::SCALE_BYTES; }
    DEVICE u32 b_scales() const { return a_scales() + Layout::A_SCALE_BYTES; }
    DEVICE u32 shared() const { return this->barriers - Layout::STAGE_BARRIERS; }
};
