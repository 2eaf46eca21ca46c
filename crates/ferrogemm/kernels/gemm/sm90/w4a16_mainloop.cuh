// The W4A16 mainloop. Four-bit weights lie along the tile's rows, and are dequantized into wgmma's register operand.
// 16-bit tokens lie along its columns, two lines to a stage, and the tensor cores keep the totals.
#pragma once
#include "common/tensor_scale.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/value_factors.cuh"

// A lane's two rows, eight apart, of one slab and stage.
template <class Config> struct WeightRows {
    using S = typename Config::Weights;
    using Compute = typename Config::Input;
    using Layout = WeightScaleLayout<Config>;
    static constexpr bool IS_MX = is_same<typename S::Scale, e8m0>;
    static constexpr u32 ROW_BYTES = STAGE_K / 2, BLOCK_BYTES = BLOCK_K / 2, STEP_K = BLOCK_K / 2;
    // A block's operands: for each of two instructions, the first and second eight of K in both rows.
    using Block = u32[2][4];

    u32 scales[2][2], zero_points[2];

    DEVICE void read_scales(u32 place, u32 row, u32 stage) {
        UNROLL for (u32 half = 0; half < 2; ++half) {
            read_of_row<typename Layout::Scales>(scales[half][0], scales[half][1], place, row + half * 8, stage);
            read_of_row<typename Layout::ZeroPoints>(
                zero_points[half], zero_points[half], place, row + half * 8, stage);
        }
    }

    // A byte is the pair that a register takes. Reading them as they lie needs no repacked weights or tokens.
    static DEVICE void read_codes(Block& codes, u32 address, u32 block) {
#ifdef X_WORDS
        UNROLL for (u32 half = 0; half < 2; ++half) {
            const int4 v = load_shared_i32x4(((address & ~3) ^ block * BLOCK_BYTES) + half * 8 * ROW_BYTES);
            codes[0][half] = v.x, codes[0][2 + half] = v.y, codes[1][half] = v.z, codes[1][2 + half] = v.w;
        }
        return;
#endif
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 byte = (address ^ block * BLOCK_BYTES) + i % 2 * 8 * ROW_BYTES + i / 2 * WORD_BYTES;
            codes[i / 4][i % 4] = is_fp4<typename S::Values> ? load_shared_signed_byte(byte) : load_shared_byte(byte);
        }
    }

    // Unless its MX scales are small, this leaves them out.
    DEVICE void dequantize(Block& pairs, u32 block, bool has_small_scales) const {
        UNROLL for (u32 i = 0; i < 8; ++i) {
            const u32 half = i % 2, group = (block * BLOCK_K + i / 4 * STEP_K) / S::k_per_scale;
            u32& pair = pairs[i / 4][i % 4];
#ifdef X_WORDS
            pair = permute_bytes(
                pair, 0, is_fp4<typename S::Values> ? lane_index() % 4 * 0x1111 + 0x8880 : lane_index() % 4 + 0x4440);
#endif
            u32 factors;
            if constexpr (is_int4<typename S::Values>) {
                pair = spread_int4_byte<Compute>(pair, int4_offsets<S, Compute>(zero_points[half], group));
                factors = scales[half][group / 2];
            } else {
                pair = spread_fp4_byte<Compute>(pair);
                constexpr u32 MX_ONES = 0x7f7f7f7f;
                if constexpr (IS_MX)
                    factors = mx_factors<true>(has_small_scales ? scales[half][0] : MX_ONES, group / 2);
                else factors = nv_factors<Compute>(scales[half][group / 4], group / 2 % 2);
            }
            pair = multiply_pair<Compute>(pair, twice(factors, group % 2));
        }
    }

    DEVICE void apply_large_scales(Block& pairs, u32 block) const {
        UNROLL for (u32 i = 0; i < 8; ++i) {
            u32& pair = pairs[i / 4][i % 4];
            pair = multiply_pair<Compute>(pair, twice(mx_factors<false>(scales[i % 2][0], block / 2), block % 2));
        }
    }

private:
    template <class Entries> static DEVICE void read_of_row(u32& first, u32& second, u32 place, u32 row, u32 stage) {
        read_entries<Entries>(first, second, place + Entries::START + row * Entries::ROW_BYTES, stage);
    }
};

template <class Config> struct W4a16Sum {
    using Rows = WeightRows<Config>;
    static constexpr u32 SLABS = Config::row_steps, SLAB_STRIDE = Fragment<Config>::SLAB_STRIDE;
    static_assert(Config::is_swapped && Config::b_lines == 2);

    static DEVICE void run(const Parameters& parameters, Fragment<Config>& total, Stages<Config>& stages,
                           const Tile& tile) {
        if (total.live_slabs(tile) == 0 || tile.k_count == 0)
            return mainloop<Config, 0>(total, stages, 0, tile.k_count);
        const f32 of_tensor = read_tensor_scale<typename Rows::S::Scale>(parameters.b_scales, tile.a_batch);
        W4a16Sum sum{total, stages, tile.k_first, tile.k_count};
        multiply_narrowest<Config>(sum, tile.cols);
        constexpr f32 DIVISOR = DEQUANTIZING_DIVISOR<typename Rows::S, typename Rows::Compute>;
        UNROLL for (auto& slab : total.values) {
            UNROLL for (f32& value : slab)
                value = value * DIVISOR * of_tensor;
        }
    }

    Fragment<Config>& total;
    Stages<Config>& stages;
    i32 k_first, k_count;

    template <u32 COLS> DEVICE void multiply_stages() {
        u32 row = total.warp_row(0) + lane_row();
        // Hoisted out of the loop over tiles, the addresses would take registers from the mainloop.
        asm volatile("" : "+r"(row));
        const u32 own_codes = kept(swizzled<Rows::ROW_BYTES>(row * Rows::ROW_BYTES) + lane_index() % 4);
        const u32 lane = kept(lane_index());
        Stages<Config> previous = stages;
        NO_UNROLL for (i32 k = 0; k < k_count; ++k, previous = stages, stages.advance()) {
            stages.wait_until_full();
            Rows rows[SLABS];
            typename Rows::Block blocks[STAGE_BLOCKS][SLABS];
            const auto read = [&](u32 block) {
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    Rows::read_codes(blocks[block][slab], stages.a() + own_codes + slab * SLAB_STRIDE * Rows::ROW_BYTES,
                                     block);
            };
            u32 all_scales = 0;
            UNROLL for (u32 slab = 0; slab < SLABS; ++slab) {
                rows[slab].read_scales(stages.scale_words(), row + slab * SLAB_STRIDE, k_first + k);
                all_scales |= rows[slab].scales[0][0] | rows[slab].scales[1][0];
            }
            read(0);
            const bool has_small_scales = !Rows::IS_MX || are_small_scales(all_scales);
            const MmaOperand<true> tokens(stages.b());
            // Each block is dequantized while the one before it is multiplied.
            UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
                wgmma_wait<1>();
                if (block + 1 < STAGE_BLOCKS) read(block + 1);
                if (block == 1) previous.release_without_branch(k > 0 ? lane : WARP_SIZE);
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    rows[slab].dequantize(blocks[block][slab], block, has_small_scales);
                if (!has_small_scales) {
                    // Keeps the branch.
                    __syncwarp();
                    UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                        rows[slab].apply_large_scales(blocks[block][slab], block);
                }
                UNROLL for (auto& slab : blocks[block])
                    pin(slab[0]), pin(slab[1]);
                wgmma_fence();
                UNROLL for (u32 half = 0; half < 2; ++half) {
                    const u32 step = block * 2 + half;
                    UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                        Config::mma(reinterpret_cast<f32(&)[COLS / 2]>(total.values[slab]), blocks[block][slab][half],
                                    tokens.descriptor(step / MMAS_PER_LINE * Config::tile_cols, step % MMAS_PER_LINE),
                                    true);
                }
                wgmma_commit();
            }
        }
        wgmma_wait<0>();
        UNROLL for (auto& slab : total.values)
            pin(slab);
        previous.release();
    }
};
