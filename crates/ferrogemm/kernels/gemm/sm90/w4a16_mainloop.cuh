// The W4A16 mainloop. Four-bit weights lie along the tile's rows, and are dequantized into wgmma's register operand.
// 16-bit tokens lie along its columns, two lines to a slice, and the tensor cores keep the totals.
#pragma once
#include "common/mma_fragments.cuh"
#include "common/tensor_scale.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/row_windows.cuh"
#include "gemm/value_factors.cuh"

// A lane's two rows of weights, eight apart, in one slice.
template <class Config> struct WeightRows {
    using S = typename Config::Weights;
    using Compute = typename Config::Input;
    using Layout = WeightScaleLayout<Config>;
    static constexpr bool IS_MX = is_same<typename S::Scale, e8m0>;
    // FP16 lacks the exponents for MX scales.
    static constexpr bool HAS_WINDOWS = IS_MX && is_same<Compute, f16>;
    static constexpr u32 ROW_BYTES = Config::a_line_bytes, BLOCK_BYTES = BLOCK_K / 2, STEP_K = BLOCK_K / 2;
    // For each of a block's two instructions, the first and the second eight of K in both rows.
    using Block = u32[2][4];

    u32 scales[2][2], zero_points[2];
    bool has_small_scales = true;

    // The whole warp calls this.
    DEVICE void read_scales(u32 place, u32 row, u32 slice) {
        UNROLL for (u32 half = 0; half < 2; ++half) {
            read_row<typename Layout::Scales>(scales[half][0], scales[half][1], place, row + half * 8, slice);
            read_row<typename Layout::ZeroPoints>(zero_points[half], zero_points[half], place, row + half * 8, slice);
        }
        has_small_scales = !IS_MX || are_small_scales(scales[0][0] | scales[1][0]);
    }

    // In their place, each byte becomes the upper one of 2^step in FP16, or of zero.
    DEVICE void take_steps(u32 half, u32 steps, bool is_zero) {
        scales[half][0] = is_zero ? 0 : (steps + 15 * EVERY_BYTE) * 4;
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
            pair = multiply_pair<Compute>(pair, HAS_WINDOWS ? __byte_perm(scales[half][0], 0, 0x0404 + group * 0x1010)
                                                            : twice(factors(half, group / 2), group % 2));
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
    template <class Entries> static DEVICE void read_row(u32& first, u32& second, u32 place, u32 row, u32 slice) {
        read_entries<Entries>(first, second, place + Entries::START + row * Entries::ROW_BYTES, slice);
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
    static_assert(Config::is_swapped && Config::row_steps == 1 && Config::b_lines == 2 * Config::slices);
    static constexpr u32 BLOCKS = Config::slices * STAGE_BLOCKS;
    // Spread into FP16, a code is 2^-14 of its value.
    using Windows = RowWindows<Config, 16, 14>;

    static DEVICE void run(const Parameters& parameters, Fragment<Config>& total, Stages<Config>& stages,
                           const Tile& tile) {
        if (total.live_slabs(tile) == 0) return mainloop<Config, 0>(total, stages, 0, tile.k_count);
        const f32 of_tensor = read_tensor_scale<typename Rows::S::Scale>(parameters.b_scales, tile.a_batch);
        W4a16Sum sum{total,    stages, tile.k_first, tile.k_first + tile.k_count, tile.rows - i32(total.warp_row(0)),
                     of_tensor};
        multiply_narrowest<Config>(sum, tile.cols);
    }

    Fragment<Config>& total;
    Stages<Config>& stages;
    i32 k_first, k_end;
    // From the warp's first.
    i32 live_rows;
    f32 of_tensor;

    template <u32 COLS> DEVICE void multiply_stages() {
        u32 row = total.warp_row(0) + lane_row();
        // Hoisted out of the loop over tiles, the addresses would take registers from the mainloop.
        asm volatile("" : "+r"(row));
        const u32 own_codes = kept(swizzled<Rows::ROW_BYTES>(row * Rows::ROW_BYTES) + lane_index() % 4);
        f32 sums[COLS / 2] = {};
        Windows windows{};
        Fp4Slab<Config> in_stage;
        if constexpr (Rows::HAS_WINDOWS) {
            in_stage = Fp4Slab<Config>::of_rows(total.warp_row(0));
            if (k_first < k_end) {
                stages.wait_until_full();
                windows.read_scales(in_stage.in(stages));
                windows.start();
            }
        }
        pin(sums);
        NO_UNROLL for (i32 k = k_first; k < k_end; ++k, stages.advance()) {
            stages.wait_until_full();
            typename Rows::Block blocks[BLOCKS];
            Rows::read_codes(blocks[0], stages.a() + own_codes, 0);
            Rows rows[Config::slices];
            if constexpr (Rows::HAS_WINDOWS) {
                windows.read_scales(in_stage.in(stages));
                const bool is_done = !windows.hold_stage() && !refit(windows, sums, in_stage.in(stages), own_codes);
                UNROLL for (u32 i = 0; i < 2 * Config::slices; ++i)
                    rows[i / 2].take_steps(i % 2, windows.steps(i / 2, i % 2), is_done);
                pin(sums);
            } else {
                UNROLL for (u32 slice = 0; slice < Config::slices; ++slice)
                    rows[slice].read_scales(stages.scale_words(slice), row, k * Config::slices + slice);
            }
            const MmaOperand<true> tokens(stages.b());
            // Each block is dequantized while the one before it is multiplied.
            UNROLL for (u32 block = 0; block < BLOCKS; ++block) {
                if (block >= 2) wgmma_wait<1>();
                if (block + 1 < BLOCKS) Rows::read_codes(blocks[block + 1], stages.a() + own_codes, block + 1);
                rows[block / STAGE_BLOCKS].dequantize(blocks[block], block % STAGE_BLOCKS);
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
        if constexpr (Rows::HAS_WINDOWS) windows.finish(sums);
        constexpr f32 DIVISOR = Rows::HAS_WINDOWS ? 1 : DEQUANTIZING_DIVISOR<typename Rows::S, typename Rows::Compute>;
        UNROLL for (u32 i = 0; i < total.VALUES; ++i)
            total.values[0][i] = i < COLS / 2 ? sums[i] * DIVISOR * of_tensor : 0;
    }

    // If no windows hold the stage, the warp adds it block by block, as `mma.sync` lets it do by itself. It then
    // returns false, and takes part in its warpgroup's products with zeros.
    template <u32 COUNT>
    DEVICE bool refit(Windows& windows, f32 (&sums)[COUNT], const Fp4Slab<Config>& slab, u32 own_codes) const {
        constexpr u32 PIECE_COLS = smaller(2 * COUNT, PIECE), TWICE_TWO_TO_14 = 0x74007400;
        if (windows.refit(slab, live_rows, sums)) return true;
        NO_UNROLL for (u32 block = 0; block < BLOCKS; ++block) {
            typename Rows::Block pairs;
            Rows::read_codes(pairs, stages.a() + own_codes, block);
            UNROLL for (u32 i = 0; i < 8; ++i)
                pairs[i / 4][i % 4] = multiply_pair<f16>(spread_fp4_byte<f16>(pairs[i / 4][i % 4]), TWICE_TWO_TO_14);
            const f32 factors[] = {slab.factor(0, block), slab.factor(1, block)};
            const u32 tokens = stages.b() + block / 2 * Config::tile_cols * LINE_BYTES;
            // Unrolled, this would read all tokens first, into registers that are not there.
            NO_UNROLL for (u32 first = 0; first < 2 * COUNT; first += PIECE_COLS) {
                f32 partial[PIECE_COLS / 2] = {};
                UNROLL for (u32 half = 0; half < 2; ++half)
                    multiply_by_shared<f16, PIECE_COLS>(
                        partial, pairs[half], tokens + first * LINE_BYTES, block % 2 * 2 + half);
                UNROLL for (u32 i = 0; i < COUNT; ++i)
                    if (value_col(i) / PIECE_COLS * PIECE_COLS == first)
                        sums[i] = __fmaf_rn(partial[i % (PIECE_COLS / 2)], factors[value_row(i) / 8], sums[i]);
            }
        }
        return false;
    }
};
