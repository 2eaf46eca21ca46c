// Fills the stages of a portable GEMM by `cp.async`. Every thread takes part.
#pragma once
#include "common/strided.cuh"
#include "common/tile.cuh"
#include "common/boxes.cuh"

// A stage holds one line along K of every row and column of the tile, then a scale for each.
template <class Config> struct StageLayout {
    static constexpr u32 B = Config::tile_rows * LINE_BYTES, A_SCALES = B + Config::tile_cols * LINE_BYTES;
    static constexpr u32 B_SCALES = A_SCALES + Config::tile_rows * 4;
    static constexpr u32 BYTES = Config::is_scaled ? round_up(B_SCALES + Config::tile_cols * 4, LINE_BYTES) : A_SCALES;
    static_assert(Config::stages * BYTES == Config::shared_bytes);
};

// Its copies are predicated, so the mainloop needs no branch. Only the gaps of the last stage matter: the others
// lie in dead rows and columns.
template <class Config, u32 EXTENT, bool K_MAJOR> struct OperandLoader {
    using Copier = BoxCopier<typename Config::Input, Config::threads, !K_MAJOR>;
    static constexpr u32 BOXES = K_MAJOR ? 1 : EXTENT / Copier::LINE, LINES = EXTENT / BOXES;
    static constexpr u32 PASSES = ceil_div(LINES, Copier::PASS_LINES), COPIES = BOXES * PASSES;
    Copier copier;

    // Nothing beyond the tile's live rows is read, but for the rest of a vector across K.
    static DEVICE PlainMap ending_at(PlainMap map, u32 end) {
        (K_MAJOR ? map.rows : map.cols) = end;
        return map;
    }

    DEVICE OperandLoader(const TensorMap& map, i32 origin, i32 live, i32 batch)
        : copier(ending_at(as_plain(map), origin + live),
                 K_MAJOR ? Corner{0, origin, batch} : Corner{origin, 0, batch}) {}

    DEVICE void load(u32 address, u32 part, u32 parts) {
        UNROLL for (u32 copy = 0; copy < COPIES; ++copy) {
            if (copy * parts / COPIES != part) continue;
            const u32 pass = copy / BOXES, box = copy % BOXES;
            // A line along K must end in zeros. One across K may end in anything, which only dead results see.
            const bool is_wanted =
                K_MAJOR ? copier.has_whole_vectors() && copier.is_live(pass) : copier.can_copy(pass, box);
            copier.copy_whole_if(is_wanted, address + box * LINES * LINE_BYTES, pass, box);
        }
        if (part + 1 < parts) return;
        if constexpr (K_MAJOR) copier.move_right();
        else copier.move_down(LINES);
    }

    DEVICE void fill_gaps(u32 address) const {
        if (K_MAJOR ? copier.has_whole_vectors() : copier.can_copy(PASSES - 1, BOXES - 1)) return;
        NO_UNROLL for (u32 copy = 0; copy < COPIES; ++copy) {
            if constexpr (K_MAJOR) copier.copy(address, copy);
            copier.fill_gap(address + copy % BOXES * LINES * LINE_BYTES, copy / BOXES, copy % BOXES);
        }
    }
};

// The first thread of every `SPAN` fetches the scale of that row or column of the tile.
template <class Config, u32 EXTENT, u32 SPAN> struct ScaleLoader {
    static constexpr u32 SCALE_BLOCK = 128;
    static_assert(EXTENT <= Config::threads);
    const Strided& scales;
    u64 source;
    i32 stages_left;

    DEVICE ScaleLoader(const Strided& scales, i32 origin, i32 live, i32 batch, i32 k_count) : scales(scales) {
        u32 row = origin + threadIdx.x;
        source = byte_address(scales, batch, SPAN == 1 ? row : row / SCALE_BLOCK, 0);
        stages_left = i32(threadIdx.x) < live && threadIdx.x % SPAN == 0 ? k_count : 0;
    }

    DEVICE void load(u32 address) {
        copy_word_async_if(stages_left-- > 0, address + threadIdx.x * 4, source);
        source += scales.col_bytes;
    }
};

struct NoScales {
    DEVICE NoScales(auto&&...) {}
    DEVICE void load(u32) {}
};

template <class Config, u32 EXTENT, u32 SPAN> struct Scales : NoScales { using NoScales::NoScales; };
template <class Config, u32 EXTENT, u32 SPAN>
    requires(bool(Config::is_scaled))
struct Scales<Config, EXTENT, SPAN> : ScaleLoader<Config, EXTENT, SPAN> {
    using ScaleLoader<Config, EXTENT, SPAN>::ScaleLoader;
};

// Loads a tile's stages one after the other. This path has no split-K.
template <class Config> struct StageLoader {
    OperandLoader<Config, Config::tile_rows, Config::a_is_k_major> a;
    OperandLoader<Config, Config::tile_cols, Config::b_is_k_major> b;
    Scales<Config, Config::tile_rows, Config::a_scale_span> a_scales;
    Scales<Config, Config::tile_cols, Config::b_scale_span> b_scales;

    DEVICE StageLoader(const Parameters& parameters, MapPair maps, const Tile& tile)
        : a(*maps.a, tile.row, tile.rows, tile.a_batch), b(*maps.b, tile.col, tile.cols, tile.b_batch),
          a_scales(parameters.a_scales, tile.row, tile.rows, tile.a_batch, tile.k_count),
          b_scales(parameters.b_scales, tile.col, tile.cols, tile.b_batch, tile.k_count) {}

    // Comes before the tile's last stage is loaded, and writes the end of K and the zeros after it.
    DEVICE void fill_gaps(u32 stage) const {
        a.fill_gaps(stage);
        b.fill_gaps(stage + StageLayout<Config>::B);
    }

    // One of `parts` even shares of the next stage. The last one commits it.
    DEVICE void load(u32 stage, u32 part = 0, u32 parts = 1) {
        a.load(stage, part, parts);
        b.load(stage + StageLayout<Config>::B, part, parts);
        if (part + 1 < parts) return;
        a_scales.load(stage + StageLayout<Config>::A_SCALES);
        b_scales.load(stage + StageLayout<Config>::B_SCALES);
        commit_copies();
    }
};
