// The multistage `mma.sync` mainloop: the products of one tile, summed over K. Each warp holds a rectangle of the tile.
#pragma once
#include "common/fragment.cuh"
#include "common/mma_fragments.cuh"
#include "gemm/sm80/loaders.cuh"

// Each 16 rows of the rectangle lie in registers as `common/fragment.cuh` describes.
template <class Config> struct WarpTile {
    static constexpr u32 SLABS = Config::warp_rows / WARP_ROWS, VALUES = Config::warp_cols / 2;
    static constexpr u32 ACROSS = Config::tile_cols / Config::warp_cols;
    static_assert(Config::tile_rows / Config::warp_rows * ACROSS * WARP_SIZE == Config::threads);
    using Values = f32[SLABS][VALUES];

    u32 row, col;
    Values values = {};

    DEVICE explicit WarpTile(u32 warp)
        : row(warp / ACROSS * Config::warp_rows), col(warp % ACROSS * Config::warp_cols) {}

    DEVICE bool is_live(const Tile& tile) const { return i32(row) < tile.rows && i32(col) < tile.cols; }
};

// A warp's arithmetic takes a stage in steps, and each step reads, then multiplies.
template <class Config> constexpr u32 STEPS = Config::is_scaled ? 1 : MMAS_PER_LINE;

template <class Config> struct WarpSum {
    using AReader = FragmentReader<Side::A, Config::warp_rows, Config::a_is_k_major>;
    using BReader = FragmentReader<Side::B, Config::warp_cols, Config::b_is_k_major>;
    static constexpr u32 SLABS = WarpTile<Config>::SLABS, GROUPS = Config::warp_cols / 8;

    WarpTile<Config>& total;
    AReader a_reader;
    BReader b_reader;
    i32 live_rows;

    DEVICE WarpSum(WarpTile<Config>& total, const Tile& tile)
        : total(total), a_reader(total.row), b_reader(total.col), live_rows(tile.rows - total.row) {}

    DEVICE void read_b(u32 (&b)[BReader::PIECES][4], u32 stage, u32 k_step) const {
        UNROLL for (u32 piece = 0; piece < BReader::PIECES; ++piece)
            b_reader.read(b[piece], stage + StageLayout<Config>::B, piece, k_step);
    }

    static DEVICE void add_product(f32* sums, const u32 (&a)[4], const u32 (&b)[BReader::PIECES][4], u32 group) {
        warp_mma<typename Config::Input>(
            sums + group * 4, a, b[group / 2][group % 2 * 2], b[group / 2][group % 2 * 2 + 1]);
    }
};

// 16-bit inputs, whose steps go along K. Products lag a step behind the reads, so the first ones
// multiply zeros. After each barrier a warp then has work at hand, which hides the first reads.
template <class Config> struct DirectSum : WarpSum<Config> {
    using Base = WarpSum<Config>;
    using Base::Base, Base::SLABS, Base::GROUPS;
    u32 a[2][SLABS][4] = {}, b[2][Base::BReader::PIECES][4] = {};

    DEVICE void read(u32 stage, u32 step) {
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            this->a_reader.read(a[step % 2][slab], stage, slab, step);
        this->read_b(b[step % 2], stage, step);
    }

    DEVICE void multiply(u32, u32 step) {
        const u32 earlier = 1 - step % 2;
        UNROLL for (u32 group = 0; group < GROUPS; ++group) {
            // Down and up again, so that each instruction shares an operand with the one before.
            UNROLL for (u32 turn = 0; turn < SLABS; ++turn) {
                u32 slab = group % 2 == 0 ? turn : SLABS - 1 - turn;
                Base::add_product(this->total.values[slab], a[earlier][slab], b[earlier], group);
            }
        }
    }

    DEVICE void finish() { multiply(0, STEPS<Config>); }
};

// FP8 inputs: the tensor cores keep only about 14 bits of a sum, so each 128 of K is summed apart, then
// promoted: scaled and added to the total. Taking one slab at a time keeps the partial sums few.
template <class Config> struct PromotedSum : WarpSum<Config> {
    using Base = WarpSum<Config>;
    using Base::Base, Base::SLABS, Base::GROUPS, Base::total;
    u32 b[MMAS_PER_LINE][Base::BReader::PIECES][4];

    DEVICE void read(u32 stage, u32) {
        UNROLL for (u32 k_step = 0; k_step < MMAS_PER_LINE; ++k_step)
            this->read_b(b[k_step], stage, k_step);
    }

    DEVICE void multiply(u32 stage, u32) {
        constexpr bool SCALE_PER_ROW = Config::a_scale_span == 1, SCALE_PER_COLUMN = Config::b_scale_span == 1;
        u32 rows = stage + StageLayout<Config>::A_SCALES + (total.row + SCALE_PER_ROW * lane_row()) * 4;
        u32 cols = stage + StageLayout<Config>::B_SCALES + (total.col + SCALE_PER_COLUMN * lane_col()) * 4;
        // Else each scale's address would be kept in a register of its own.
        asm("" : "+r"(rows), "+r"(cols));
        float2 col_scales[GROUPS];
        UNROLL for (u32 group = 0; group < GROUPS; ++group) {
            if constexpr (SCALE_PER_COLUMN) col_scales[group] = load_shared_f32x2(cols + group * 8 * 4);
            else col_scales[group].x = col_scales[group].y = group == 0 ? load_shared_f32(cols) : col_scales[0].x;
        }
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab) {
            if (slab > 0 && i32(slab * WARP_ROWS) >= this->live_rows) break;
            u32 a[MMAS_PER_LINE][4];
            UNROLL for (u32 k_step = 0; k_step < MMAS_PER_LINE; ++k_step)
                this->a_reader.read(a[k_step], stage, slab, k_step);
            f32 row_scales[2], partial[4 * GROUPS] = {};
            row_scales[0] = load_shared_f32(rows + SCALE_PER_ROW * slab * WARP_ROWS * 4);
            row_scales[1] = SCALE_PER_ROW ? load_shared_f32(rows + (slab * WARP_ROWS + 8) * 4) : row_scales[0];
            UNROLL for (u32 k_step = 0; k_step < MMAS_PER_LINE; ++k_step) {
                UNROLL for (u32 group = 0; group < GROUPS; ++group)
                    Base::add_product(partial, a[k_step], b[k_step], group);
            }
            UNROLL for (u32 i = 0; i < 4 * GROUPS; ++i) {
                f32 scale =
                    __fmul_rn(row_scales[value_row(i) / 8], i % 2 == 0 ? col_scales[i / 4].x : col_scales[i / 4].y);
                total.values[slab][i] = __fmaf_rn(partial[i], scale, total.values[slab][i]);
            }
        }
    }

    DEVICE void finish() {}
};

// A warp without live results only loads, so that work follows live rows.
struct NoSum {
    DEVICE void read(u32, u32) {}
    DEVICE void multiply(u32, u32) {}
    DEVICE void finish() {}
};

// One barrier for each stage frees it, and shows that the next one has landed.
template <class Config> DEVICE void mainloop(auto sum, StageLoader<Config>& loader, u32 shared, i32 k_count) {
    constexpr u32 BYTES = StageLayout<Config>::BYTES;
    // Copies that are spread over the steps hold up no reads, but with two stages they would be late.
    constexpr u32 PARTS = Config::stages > 2 ? STEPS<Config> : 1;
    auto wait_for_stage = [] {
        wait_for_copies<Config::stages - 2>();
        __syncthreads();
    };

    const u32 last_stage = shared + (Config::stages - 1) * BYTES;
    NO_UNROLL for (u32 stage = shared, count = 1; stage != last_stage; stage += BYTES, ++count) {
        if (i32(count) == k_count) loader.fill_gaps(stage);
        loader.load(stage);
    }
    wait_for_stage();
    u32 stage = shared, freed = last_stage;
    // The inner loop stops once, when the last stage is next to load, and so has no branch in it.
    NO_UNROLL do {
        if (k_count == Config::stages) loader.fill_gaps(freed);
        NO_UNROLL do {
            UNROLL for (u32 step = 0; step < STEPS<Config>; ++step) {
                sum.read(stage, step);
                if (step < PARTS) loader.load(freed, step, PARTS);
                sum.multiply(stage, step);
            }
            wait_for_stage();
            freed = stage;
            stage = stage == last_stage ? shared : stage + BYTES;
        } while (--k_count > 0 && k_count != Config::stages);
    } while (k_count > 0);
    sum.finish();
}
