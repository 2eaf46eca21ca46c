// Restates a warp's MXFP4 weights exactly in a type with fewer exponents than their scales.
//
// That type has room for FP4 times `STEPS` neighbouring powers of two. So each row has a window of so many scales. A
// block's step inside the window goes into its values, as 2^(step - BIAS), and the window's own factor stays with the
// row's totals. A window is named by its lowest E8M0 code.
#pragma once
#include "gemm/sm90/fp4_slab.cuh"

template <class Config, u32 STEPS, u32 BIAS> struct RowWindows {
    // Totals are in units of one under this window.
    static constexpr u32 UNIT = E8M0_ONE - BIAS;
    // For each of the lane's two rows. A window fills every byte.
    u32 windows[2], scales[Config::slices][2];

    DEVICE void read_scales(const Fp4Slab<Config>& slab) {
        UNROLL for (u32 i = 0; i < 2 * Config::slices; ++i)
            scales[i / 2][i % 2] = slab.read_scales(i % 2, i / 2);
    }

    // While the totals are still zero.
    DEVICE void start() {
        UNROLL for (u32 half = 0; half < 2; ++half)
            set(half, around(scales[0][half] & 0xff));
    }

    // A byte for each block. A scale outside the window sets a higher bit of it.
    DEVICE u32 steps(u32 slice, u32 half) const { return scales[slice][half] - windows[half]; }

    // The whole warp calls this, and `refit` if it says no.
    DEVICE bool hold_stage() const {
        u32 all = 0;
        UNROLL for (u32 i = 0; i < 2 * Config::slices; ++i)
            all |= steps(i / 2, i % 2);
        return __all_sync(ALL_LANES, (all & ~((STEPS - 1) * EVERY_BYTE)) == 0);
    }

    // The windows of trained weights seldom move. Whether any can hold a stage depends on that stage alone, and so
    // do the bits. If none can, this returns false, with the totals in units of one.
    template <u32 COUNT> DEVICE bool refit(const Fp4Slab<Config>& slab, i32 live_rows, f32 (&totals)[COUNT]) {
        u32 moved[] = {window(0), window(1)}, inside[2][Config::slices];
        const bool fits = __all_sync(
            ALL_LANES, fit(slab, 0, live_rows, moved[0], inside[0]) & fit(slab, 1, live_rows, moved[1], inside[1]));
        UNROLL for (u32 half = 0; half < 2; ++half) {
            move(half, fits ? moved[half] : UNIT, totals);
            UNROLL for (u32 slice = 0; slice < Config::slices; ++slice)
                scales[slice][half] = windows[half] + inside[half][slice];
        }
        return fits;
    }

    template <u32 COUNT> DEVICE void finish(f32 (&totals)[COUNT]) {
        UNROLL for (u32 half = 0; half < 2; ++half)
            move(half, UNIT, totals);
    }

private:
    static DEVICE u32 around(i32 code) { return nearest_safe_unit(code - (STEPS / 2 - 1) + BIAS) - BIAS; }
    static DEVICE bool holds(u32 window, u32 low, u32 high) { return low >= window && high < window + STEPS; }

    DEVICE u32 window(u32 half) const { return windows[half] & 0xff; }

    DEVICE void set(u32 half, u32 window) {
        windows[half] = window * EVERY_BYTE;
        // Else both forms take a register.
        asm volatile("" : "+r"(windows[half]));
    }

    template <u32 COUNT> DEVICE void move(u32 half, u32 to, f32 (&totals)[COUNT]) {
        const f32 factor = __uint_as_float((127 + window(half) - to) << 23);
        UNROLL for (u32 i = 0; i < COUNT; ++i)
            if (value_row(i) / 8 == half) totals[i] = __fmul_rn(totals[i], factor);
        set(half, to);
    }

    // Finds a window for a row's scales, keeping the present one if that will do, and their steps in it. Each lane
    // of a quad looks at one block of each slice. A dead row holds whatever was there before, which must steer nothing.
    static DEVICE bool fit(const Fp4Slab<Config>& slab, u32 half, i32 live_rows, u32& window,
                           u32 (&steps)[Config::slices]) {
        const u32 own = lane_index() % STAGE_BLOCKS;
        u32 low = 0xff, high = 0, codes[Config::slices];
        bool counts[Config::slices];
        UNROLL for (u32 slice = 0; slice < Config::slices; ++slice) {
            codes[slice] = slab.read_scale(half, slice * STAGE_BLOCKS + own);
            counts[slice] =
                slab.needs_scale(half, slice * STAGE_BLOCKS + own) && i32(lane_row() + half * 8) < live_rows;
            low = smaller(low, counts[slice] ? codes[slice] : 0xff);
            high = larger(high, counts[slice] ? codes[slice] : 0);
        }
        UNROLL for (u32 partner = 1; partner < STAGE_BLOCKS; partner *= 2) {
            low = smaller(low, __shfl_xor_sync(ALL_LANES, low, partner));
            high = larger(high, __shfl_xor_sync(ALL_LANES, high, partner));
        }
        if (!holds(window, low, high)) window = around((low + high) / 2);
        UNROLL for (u32 slice = 0; slice < Config::slices; ++slice) {
            steps[slice] = counts[slice] ? (codes[slice] - window) % STEPS << 8 * own : 0;
            UNROLL for (u32 partner = 1; partner < STAGE_BLOCKS; partner *= 2)
                steps[slice] |= __shfl_xor_sync(ALL_LANES, steps[slice], partner);
        }
        return holds(window, low, high);
    }
};
