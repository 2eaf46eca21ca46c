// The W4A8 mainloop. MXFP4 weights lie along the tile's rows and become wgmma's register operand. Block-FP8 tokens
// lie along its columns, and each slice is promoted with their scales.
#pragma once
#include "common/mma_fragments.cuh"
#include "gemm/sm90/mainloop.cuh"
#include "gemm/sm90/row_windows.cuh"

template <class Config> struct W4a8Sum {
    using Slab = Fp4Slab<Config>;
    static constexpr u32 SLICES = Config::slices, PIECE_COLS = smaller(Config::tile_cols, PIECE);
    static_assert(Config::is_swapped && Config::row_steps == 1 && Config::tile_cols % PIECE_COLS == 0);
    static_assert(Config::b_scale_span == 1 || Config::b_scale_span % PIECE_COLS == 0);

    static DEVICE void run(const Parameters&, Fragment<Config>& total, Stages<Config>& stages, const Tile& tile) {
        Held held;
        W4a8Sum{total, stages, held, tile.k_count}.sum(tile);
    }

    // NVRTC 13.0 can loop for ever on a struct that has both arrays and references.
    struct Held {
        RowWindows<Config, 8, 1> windows;
        // The stage's codes, and then its operands.
        u32 words[Slab::BLOCKS][4];
    };

    Fragment<Config>& total;
    Stages<Config>& stages;
    Held& held;
    i32 stages_left;
    const Slab in_stage = Slab::of_rows(total.warp_row(0));
    const u32 ones = Fp4Table::kept_ones(), own_col = kept(lane_col());

    DEVICE void sum(const Tile& tile) {
        if (total.live_slabs(tile) == 0 || stages_left == 0) return mainloop<Config, 0>(total, stages, 0, stages_left);
        stages.wait_until_full();
        read(stages);
        held.windows.start();
        NO_UNROLL while (stages_left > 0) {
            if (!held.windows.hold_stage()) refit(tile);
            multiply_narrowest<Config>(*this, tile.cols);
        }
        held.windows.finish(total.values[0]);
    }

    DEVICE void read(const Stages<Config>& stage) {
        held.windows.read_scales(in_stage.in(stage));
        UNROLL for (u32 block = 0; block < Slab::BLOCKS; ++block)
            in_stage.in(stage).read(held.words[block], block);
    }

    DEVICE void convert(u32 (&words)[4], u32 upper_step, u32 lower_step) const {
        const Fp4Table tables[] = {Fp4Table(upper_step), Fp4Table(lower_step)};
        UNROLL for (u32 i = 0; i < 4; ++i)
            words[i] = tables[i % 2].convert(words[i], ones);
    }

    DEVICE void refit(const Tile& tile) {
        // Made anew, or what this path derives from it would be hoisted, and spill.
        const Slab slab = Slab::of_rows(total.warp_row(0)).in(stages);
        const bool fits = held.windows.refit(slab, tile.rows - total.warp_row(0), total.values[0]);
        if (!fits) add_block_by_block(slab);
        // The warp still takes part in its warpgroup's products, with zeros if it is done.
        UNROLL for (u32 block = 0; block < Slab::BLOCKS; ++block) {
            slab.read(held.words[block], block);
            UNROLL for (u32& word : held.words[block])
                word = fits ? word : 0;
        }
    }

    // For scales that lie too far apart. `mma.sync` lets one warp do this by itself.
    DEVICE void add_block_by_block(const Slab& slab) {
        NO_UNROLL for (u32 block = 0; block < Slab::BLOCKS; ++block) {
            const u32 slice = SLICES > 1 ? block / STAGE_BLOCKS : 0;
            u32 operand[4];
            slab.read(operand, block);
            convert(operand, 1, 1);
            const f32 rows[] = {slab.factor(0, block), slab.factor(1, block)};
            UNROLL for (u32 first = 0; first < Config::tile_cols; first += PIECE_COLS) {
                // Keeps the assembler from reading all tokens first, into registers that are not there.
                __syncwarp();
                f32 partial[PIECE_COLS / 2] = {};
                multiply_by_shared<e4m3, PIECE_COLS>(
                    partial, operand, stages.b() + (slice * Config::tile_cols + first) * LINE_BYTES,
                    block - slice * STAGE_BLOCKS);
                ColScales<Config, PIECE_COLS> cols;
                cols.read(stages.b_scales(slice), first, own_col);
                promote(first, partial, [&](u32 i) {
                    return scale_product<true, Config::b_scales_stages>(rows[value_row(i) / 8], cols.of(i));
                });
            }
        }
    }

    template <u32 COUNT> DEVICE void promote(u32 first, const f32 (&partial)[COUNT], auto scale_of) {
        UNROLL for (u32 i = 0; i < COUNT; ++i) {
            f32& sum = total.values[0][first / 2 + i];
            sum = __fmaf_rn(partial[i], scale_of(i), sum);
            // Else the next product is issued first, into a second set of registers.
            asm volatile("" : "+f"(sum));
        }
    }

    // Goes on to the end of the tile, or to a stage that needs other windows.
    template <u32 COLS> DEVICE void multiply_stages() {
        NO_UNROLL do
            multiply<COLS>();
        while (stages_left > 0 && held.windows.hold_stage());
    }

    template <u32 COLS> DEVICE void multiply() {
        const MmaOperand<true> tokens(stages.b());
        ColScales<Config, COLS> cols[SLICES];
        UNROLL for (u32 slice = 0; slice < SLICES; ++slice)
            cols[slice].read(stages.b_scales(slice), 0, own_col);
        f32 partial[SLICES][COLS / 2];
        // Each block is converted while the one before it is multiplied. Slices take turns, since neither waits for the
        // other's sums.
        UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
            UNROLL for (u32 slice = 0; slice < SLICES; ++slice) {
                auto step = [&](u32 half) { return __byte_perm(held.windows.steps(slice, half), 0, 0x4440 + block); };
                convert(held.words[slice * STAGE_BLOCKS + block], step(0), step(1));
            }
            wgmma_fence();
            UNROLL for (u32 slice = 0; slice < SLICES; ++slice)
                Config::mma(partial[slice], held.words[slice * STAGE_BLOCKS + block],
                            tokens.descriptor(slice * Config::tile_cols, block), block > 0);
        }
        wgmma_commit();
        // The product hides the wait for the next stage, and the promotion its reads. The last stage is read again,
        // since the assembler would move the promotion ahead of a branch.
        Stages<Config> next = stages;
        if (--stages_left > 0) next.advance();
        next.wait_until_full();
        wgmma_wait<0>();
        UNROLL for (auto& sums : partial)
            pin(sums);
        read(next);
        stages.release();
        stages.advance();
        UNROLL for (u32 slice = 0; slice < SLICES; ++slice)
            promote(0, partial[slice], [&](u32 i) { return Config::b_scales_stages ? cols[slice].of(i) : 1; });
    }
};
