// The W4A16 mainloop. Four-bit weights lie along the tile's rows, and are dequantized into wgmma's register operand.
// 16-bit tokens lie along its columns, two lines to a stage, and the tensor cores keep the totals.
#pragma once
#include "common/tensor_scale.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/value_factors.cuh"

// A lane's two rows of weights, eight apart, in one stage.
template <class Config> struct WeightRows {
    using S = typename Config::Weights;
    using Compute = typename Config::Input;
    using Layout = WeightScaleLayout<Config>;
    static constexpr bool IS_MX = is_same<typename S::Scale, e8m0>;
    static constexpr u32 ROW_BYTES = STAGE_K / 2, BLOCK_BYTES = BLOCK_K / 2, STEP_K = BLOCK_K / 2;
    // For each of a block's two instructions, the first and the second eight of K in both rows.
    using Block = u32[2][4];

    u32 scales[2][2], zero_points[2];
    bool has_small_scales;

    // The whole warp calls this.
    DEVICE WeightRows(u32 place, u32 row, u32 stage) {
        UNROLL for (u32 half = 0; half < 2; ++half) {
            read_row<typename Layout::Scales>(scales[half][0], scales[half][1], place, row + half * 8, stage);
            read_row<typename Layout::ZeroPoints>(zero_points[half], zero_points[half], place, row + half * 8, stage);
        }
        has_small_scales = !IS_MX || are_small_scales(scales[0][0] | scales[1][0]);
    }

    // A byte is the pair that a register takes. Reading them one by one needs no repacked weights or tokens.
    static DEVICE void read_codes(Block& codes, u32 address, u32 block) {
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 byte = (address ^ block * BLOCK_BYTES) + i % 2 * 8 * ROW_BYTES + i / 2 * WORD_BYTES;
            codes[i / 4][i % 4] = is_fp4<typename S::Values> ? load_shared_signed_byte(byte) : load_shared_byte(byte);
        }
    }

    DEVICE void dequantize(Block& pairs, u32 block) const {
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 half = i % 2, group = (block * BLOCK_K + i / 4 * STEP_K) / S::k_per_scale;
            u32& pair = pairs[i / 4][i % 4];
            if constexpr (is_fp4<typename S::Values>) pair = spread_fp4_byte<Compute>(pair);
            else pair = spread_int4_byte<Compute>(pair, int4_offsets<S, Compute>(zero_points[half], group));
            pair = multiply_pair<Compute>(pair, twice(factors(half, group / 2), group % 2));
        }
        if (!has_small_scales) {
            // Keeps the branch.
            __syncwarp();
            UNROLL for (u32 i = 0; i < 8; ++i) {
                u32& pair = pairs[i / 4][i % 4];
                pair = multiply_pair<Compute>(pair, twice(mx_factors<false>(scales[i % 2][0], block / 2), block % 2));
            }
        }
    }

private:
    template <class Entries> static DEVICE void read_row(u32& first, u32& second, u32 place, u32 row, u32 stage) {
        read_entries<Entries>(first, second, place + Entries::START + row * Entries::ROW_BYTES, stage);
    }

    // Of two neighbouring groups. Large MX scales follow in a second product.
    DEVICE u32 factors(u32 half, u32 groups) const {
        if constexpr (IS_MX)
            return mx_factors<true>(has_small_scales ? scales[half][0] : E8M0_ONE * EVERY_BYTE, groups);
        else if constexpr (is_fp4<typename S::Values>) return nv_factors<Compute>(scales[half][groups / 2], groups % 2);
        else return scales[half][groups];
    }
};

template <class Config> struct W4a16Sum {
    using Rows = WeightRows<Config>;
    static_assert(Config::is_swapped && Config::row_steps == 1 && Config::b_lines == 2);

    static DEVICE void run(const Parameters& parameters, Fragment<Config>& total, Stages<Config>& stages,
                           const Tile& tile) {
        if (total.live_slabs(tile) == 0) return mainloop<Config, 0>(total, stages, 0, tile.k_count);
        const f32 of_tensor = read_tensor_scale<typename Rows::S::Scale>(parameters.b_scales, tile.a_batch);
        W4a16Sum sum{total, stages, tile.k_first, tile.k_first + tile.k_count, of_tensor};
        multiply_narrowest<Config>(sum, tile.cols);
    }

    Fragment<Config>& total;
    Stages<Config>& stages;
    i32 k_first, k_end;
    f32 of_tensor;

    template <u32 COLS> DEVICE void multiply_stages() {
        u32 row = total.warp_row(0) + lane_row();
        // Hoisted out of the loop over tiles, the addresses would take registers from the mainloop.
        asm volatile("" : "+r"(row));
        const u32 own_codes = kept(swizzled<Rows::ROW_BYTES>(row * Rows::ROW_BYTES) + lane_index() % 4);
        f32 sums[COLS / 2] = {};
        pin(sums);
        NO_UNROLL for (i32 k = k_first; k < k_end; ++k, stages.advance()) {
            stages.wait_until_full();
            typename Rows::Block blocks[STAGE_BLOCKS];
            Rows::read_codes(blocks[0], stages.a() + own_codes, 0);
            const Rows rows(stages.scale_words(), row, k);
            const MmaOperand<true> tokens(stages.b());
            // Each block is dequantized while the one before it is multiplied.
            UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
                if (block >= 2) wgmma_wait<1>();
                if (block + 1 < STAGE_BLOCKS) Rows::read_codes(blocks[block + 1], stages.a() + own_codes, block + 1);
                rows.dequantize(blocks[block], block);
                pin(blocks[block][0]), pin(blocks[block][1]);
                wgmma_fence();
                UNROLL for (u32 half = 0; half < 2; ++half) {
                    const u32 step = block * 2 + half, line = step / MMAS_PER_LINE * Config::tile_cols;
                    Config::mma(sums, blocks[block][half], tokens.descriptor(line, step % MMAS_PER_LINE), true);
                }
                wgmma_commit();
            }
            // The other warpgroups keep the tensor cores busy meanwhile.
            wgmma_wait<0>();
            pin(sums);
            stages.release();
            __syncwarp();
        }
        constexpr f32 DIVISOR = DEQUANTIZING_DIVISOR<typename Rows::S, typename Rows::Compute>;
        UNROLL for (u32 i = 0; i < total.VALUES; ++i)
            total.values[0][i] = i < COLS / 2 ? sums[i] * DIVISOR * of_tensor : 0;
    }
};
