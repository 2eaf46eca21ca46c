// The W4A8 mainloop. MXFP4 weights lie along the tile's rows and become wgmma's register operand. Block-FP8 tokens
// lie along its columns, and each stage is promoted with their scales.
#pragma once
#include "common/mma_fragments.cuh"
#include "gemm/sm90/fp4_slab.cuh"
#include "gemm/sm90/mainloop.cuh"

template <class Config> struct W4a8Sum {
    static constexpr u32 WIDTH_STEP = Config::width_step;
    static_assert(Config::is_swapped && Config::row_steps == 1 && Config::tile_cols % WIDTH_STEP == 0);
    static_assert(Config::b_scale_span == 1 || Config::b_scale_span % WIDTH_STEP == 0);

    static DEVICE void run(const Parameters&, Fragment<Config>& total, Stages<Config>& stages, const Tile& tile) {
        Held held;
        W4a8Sum{total, stages, held, tile.k_count}.sum(tile);
    }

    // NVRTC 13.0 can loop for ever on a struct that has both arrays and references.
    struct Held {
        // For each of the lane's two rows. A window fills every byte.
        u32 windows[2], scales[2];
        // The stage's codes, and then its operands.
        u32 words[MMAS_PER_LINE][4];
    };

    Fragment<Config>& total;
    Stages<Config>& stages;
    Held& held;
    i32 stages_left;
    const Fp4Slab in_stage = Fp4Slab::of_rows(total.warp_row(0));
    const u32 own_col = kept(lane_col());

    DEVICE void sum(const Tile& tile) {
        if (total.live_slabs(tile) == 0 || stages_left == 0) return mainloop<Config, 0>(total, stages, 0, stages_left);
        stages.wait_until_full();
        read(stages);
        UNROLL for (u32 half = 0; half < 2; ++half)
            set_window(half, window_around(held.scales[half] & 0xff));
        NO_UNROLL while (stages_left > 0) {
            if (!fits_windows()) refit(tile);
            multiply_narrowest<Config>(*this, tile.cols);
        }
        UNROLL for (u32 half = 0; half < 2; ++half)
            move_window(half, UNIT_WINDOW);
    }

    DEVICE Fp4Slab slab() const { return slab(stages); }
    DEVICE Fp4Slab slab(const Stages<Config>& stage) const {
        return {stage.a() + in_stage.codes, stage.scale_words() + in_stage.scales, in_stage.ones};
    }

    DEVICE void read(const Stages<Config>& stage) {
        UNROLL for (u32 half = 0; half < 2; ++half)
            held.scales[half] = slab(stage).read_scales(half);
        UNROLL for (u32 block = 0; block < MMAS_PER_LINE; ++block)
            slab(stage).read(held.words[block], block);
    }

    DEVICE u32 window(u32 half) const { return held.windows[half] & 0xff; }

    DEVICE void set_window(u32 half, u32 window) {
        held.windows[half] = window * EVERY_BYTE;
        // Else both forms take a register.
        asm volatile("" : "+r"(held.windows[half]));
    }

    // A scale outside the window sets a higher bit of its byte.
    DEVICE u32 steps(u32 half) const { return held.scales[half] - held.windows[half]; }
    DEVICE bool fits_windows() const {
        return __all_sync(ALL_LANES, ((steps(0) | steps(1)) & ~((WINDOW_STEPS - 1) * EVERY_BYTE)) == 0);
    }

    DEVICE void move_window(u32 half, u32 to) {
        const f32 factor = __uint_as_float((127 + window(half) - to) << 23);
        UNROLL for (u32 i = 0; i < total.VALUES; ++i)
            if (value_row(i) / 8 == half) total.values[0][i] = __fmul_rn(total.values[0][i], factor);
        set_window(half, to);
    }

    // The windows of trained weights seldom move. Whether any can hold a stage depends on that stage alone, and so
    // do the bits.
    DEVICE void refit(const Tile& tile) {
        u32 moved[] = {window(0), window(1)}, inside[2];
        auto fit = [&](u32 half) {
            const bool is_live = i32(total.warp_row(0) + lane_row() + half * 8) < tile.rows;
            return slab().fit(half, is_live, moved[half], inside[half]);
        };
        const bool fits = __all_sync(ALL_LANES, fit(0) & fit(1));
        UNROLL for (u32 half = 0; half < 2; ++half) {
            move_window(half, fits ? moved[half] : UNIT_WINDOW);
            held.scales[half] = held.windows[half] + inside[half];
        }
        if (!fits) add_block_by_block();
        // The warp still takes part in its warpgroup's products, with zeros if it is done.
        UNROLL for (u32 block = 0; block < MMAS_PER_LINE; ++block) {
            slab().read(held.words[block], block);
            UNROLL for (u32& word : held.words[block])
                word = fits ? word : 0;
        }
    }

    // For scales that lie too far apart. `mma.sync` lets one warp do this by itself.
    DEVICE void add_block_by_block() {
        NO_UNROLL for (u32 block = 0; block < MMAS_PER_LINE; ++block) {
            u32 operand[4];
            slab().read(operand, block);
            in_stage.convert(operand, 1, 1);
            f32 rows[2];
            UNROLL for (u32 half = 0; half < 2; ++half)
                rows[half] = slab().needs_scale(half, block) ? to_f32(e8m0{slab().read_scale(half, block)}) : 1;
            UNROLL for (u32 first = 0; first < Config::tile_cols; first += WIDTH_STEP) {
                // Keeps the assembler from reading all tokens first, into registers that are not there.
                __syncwarp();
                f32 partial[WIDTH_STEP / 2] = {};
                multiply_by_shared<e4m3, WIDTH_STEP>(partial, operand, stages.b() + first * LINE_BYTES, block);
                ColScales<Config, WIDTH_STEP> cols;
                cols.read(stages.b_scales(), first, own_col);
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
        while (stages_left > 0 && fits_windows());
    }

    template <u32 COLS> DEVICE void multiply() {
        const MmaOperand<true> tokens(stages.b());
        ColScales<Config, COLS> cols;
        cols.read(stages.b_scales(), 0, own_col);
        f32 partial[COLS / 2];
        // Each block is converted while the one before it is multiplied.
        UNROLL for (u32 block = 0; block < MMAS_PER_LINE; ++block) {
            auto step = [&](u32 half) { return __byte_perm(steps(half), 0, 0x4440 + block); };
            in_stage.convert(held.words[block], step(0), step(1));
            wgmma_fence();
            Config::mma(partial, held.words[block], tokens.descriptor(0, block), block > 0);
        }
        wgmma_commit();
        // The product hides the wait for the next stage, and the promotion its reads. The last stage is read again,
        // since the assembler would move the promotion ahead of a branch.
        Stages<Config> next = stages;
        if (--stages_left > 0) next.advance();
        next.wait_until_full();
        wgmma_wait<0>();
        pin(partial);
        read(next);
        stages.release();
        stages.advance();
        promote(0, partial, [&](u32 i) { return Config::b_scales_stages ? cols.of(i) : 1; });
    }
};
