// The products of one tile, summed over K. Each warp holds a rectangle of the tile.
#pragma once
#include "epilogue/fragment.cuh"
#include "sm80/fragments.cuh"
#include "sm80/loaders.cuh"

// Each 16 rows of the rectangle lie in registers as `fragment.cuh` describes.
template <class K> struct WarpTile {
    static constexpr u32 SLABS = K::warp_rows / WARP_ROWS, VALUES = K::warp_cols / 2;
    static constexpr u32 ACROSS = K::tile_cols / K::warp_cols;
    static_assert(K::tile_rows / K::warp_rows * ACROSS * WARP_SIZE == K::threads);
    using Values = f32[SLABS][VALUES];

    u32 row, col;
    Values values = {};

    DEVICE explicit WarpTile(u32 warp) : row(warp / ACROSS * K::warp_rows), col(warp % ACROSS * K::warp_cols) {}

    DEVICE bool is_live(const Tile& tile) const { return i32(row) < tile.rows && i32(col) < tile.cols; }
};

// A warp's arithmetic. It holds the operands of two steps, so that one is read during the other.
template <class K> struct Multiplier {
    using Total = WarpTile<K>;
    using AReader = FragmentReader<Side::A, K::warp_rows, K::a_is_k_major>;
    using BReader = FragmentReader<Side::B, K::warp_cols, K::b_is_k_major>;

    Total& total;
    AReader a_reader;
    BReader b_reader;
    u32 a[2][AReader::PIECES][4], b[2][BReader::PIECES][4];
    // FP8 tensor cores keep only about 14 bits of a sum, so each 128 of K is summed apart.
    typename Total::Values partial;
    f32 row_scales[Total::SLABS][2], col_scales[Total::VALUES / 2];

    DEVICE explicit Multiplier(Total& total) : total(total), a_reader(total.row), b_reader(total.col) {}

    DEVICE void read(u32 stage, u32 step) {
        UNROLL for (u32 piece = 0; piece < AReader::PIECES; ++piece) a_reader.read(a[step % 2][piece], stage, piece, step);
        UNROLL for (u32 piece = 0; piece < BReader::PIECES; ++piece) b_reader.read(b[step % 2][piece], stage + StageLayout<K>::B, piece, step);
        if (K::is_scaled && step + 1 == MMAS_PER_LINE) read_scales(stage);
    }

    DEVICE void multiply(u32 step) {
        auto& sums = K::is_scaled ? partial : total.values;
        if (K::is_scaled && step == 0) UNROLL for (auto& slab : partial) UNROLL for (f32& sum : slab) sum = 0.0f;
        UNROLL for (u32 group = 0; group < K::warp_cols / 8; ++group) {
            const u32* words = &b[step % 2][group / 2][group % 2 * 2];
            // Down and up again, so that each instruction shares an operand with the one before.
            UNROLL for (u32 turn = 0; turn < Total::SLABS; ++turn) {
                u32 slab = group % 2 == 0 ? turn : Total::SLABS - 1 - turn;
                warp_mma<typename K::Input>(&sums[slab][group * 4], a[step % 2][slab], words[0], words[1]);
            }
        }
        if (K::is_scaled && step + 1 == MMAS_PER_LINE) promote();
    }

    DEVICE void read_scales(u32 stage) {
        u32 rows = stage + StageLayout<K>::A_SCALES + total.row * 4, cols = stage + StageLayout<K>::B_SCALES + total.col * 4;
        if constexpr (K::a_scale_span == 1) {
            UNROLL for (u32 i = 0; i < 2 * Total::SLABS; ++i) row_scales[i / 2][i % 2] = load_shared_f32(rows + (i * 8 + lane_row()) * 4);
        } else {
            f32 scale = load_shared_f32(rows);
            UNROLL for (auto& pair : row_scales) pair[0] = pair[1] = scale;
        }
        if constexpr (K::b_scale_span == 1) {
            UNROLL for (u32 i = 0; i < Total::VALUES / 2; i += 2) {
                float2 pair = load_shared_f32x2(cols + (i * 4 + lane_col()) * 4);
                col_scales[i] = pair.x;
                col_scales[i + 1] = pair.y;
            }
        } else {
            f32 scale = load_shared_f32(cols);
            UNROLL for (f32& each : col_scales) each = scale;
        }
    }

    DEVICE void promote() {
        UNROLL for (u32 slab = 0; slab < Total::SLABS; ++slab)
            UNROLL for (u32 i = 0; i < Total::VALUES; ++i) {
                f32 scale = __fmul_rn(row_scales[slab][value_row(i) / 8], col_scales[i / 4 * 2 + i % 2]);
                total.values[slab][i] = __fmaf_rn(partial[slab][i], scale, total.values[slab][i]);
            }
    }
};

// A warp without live results only loads, so that work follows live rows.
struct Bystander {
    DEVICE void read(u32, u32) {}
    DEVICE void multiply(u32) {}
};

// There is one barrier for each stage. It comes before the stage's last step, whose operands are
// in registers by then: it frees that stage and shows that the next has landed.
template <class K> DEVICE void sum_products(auto multiplier, StageLoader<K>& loader, u32 shared, i32 k_count) {
    constexpr u32 BYTES = StageLayout<K>::BYTES, LAST_STEP = MMAS_PER_LINE - 1;
    // Copies that are spread over the steps hold up no reads, but with few stages they would be late.
    constexpr bool SPREADS = K::stages > 2;
    constexpr u32 AHEAD = K::stages - SPREADS;

    NO_UNROLL for (u32 slot = 0; slot < AHEAD; ++slot) loader.load(shared + slot * BYTES);
    wait_for_copies<AHEAD - 1>();
    __syncthreads();
    u32 stage = shared, freed = shared + (K::stages - 1) * BYTES;
    multiplier.read(stage, 0);
    NO_UNROLL for (i32 k = 0; k < k_count; ++k) {
        UNROLL for (u32 step = 0; step < LAST_STEP; ++step) {
            multiplier.read(stage, step + 1);
            if constexpr (SPREADS) loader.load(freed, step, LAST_STEP);
            multiplier.multiply(step);
        }
        wait_for_copies<K::stages - 2>();
        __syncthreads();
        freed = stage;
        stage = stage == shared + (K::stages - 1) * BYTES ? shared : stage + BYTES;
        multiplier.read(stage, 0);
        if constexpr (!SPREADS) loader.load(freed);
        multiplier.multiply(LAST_STEP);
    }
    // Zeros that are still under way must not land on the next tile. Only this thread writes there.
    wait_for_copies<0>();
}
