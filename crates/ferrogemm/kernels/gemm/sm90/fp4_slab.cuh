// A warp's 16 rows of MXFP4 weights in one stage, restated exactly as the E4M3 operand of a product.
//
// E4M3 has room for FP4 times eight neighbouring powers of two. So each row has a window of eight scales. A block's
// step inside the window goes into its values, and the window's own factor stays with the row's totals.
#pragma once
#include "common/fp4_table.cuh"
#include "common/fragment.cuh"
#include "ptx/shared.cuh"
#include "ptx/wgmma.cuh"

// A window is named by its lowest E8M0 code.
constexpr u32 WINDOW_STEPS = 8;
// Totals are in units of one under this window.
constexpr u32 UNIT_WINDOW = E8M0_ONE - 1;

DEVICE u32 window_around(i32 code) { return nearest_safe_unit(code - (WINDOW_STEPS / 2 - 2)) - 1; }
DEVICE bool window_holds(u32 window, u32 low, u32 high) { return low >= window && high < window + WINDOW_STEPS; }

// Where a lane finds its two rows, which are eight apart. A block is the 32 values of one scale and one product.
struct Fp4Slab {
    static constexpr u32 ROW_BYTES = LINE_BYTES / 2, BLOCK_BYTES = ROW_BYTES / MMAS_PER_LINE;
    // Of the lane's first codes, and of its first row's scales.
    u32 codes, scales;
    u32 ones;

    // Within a stage.
    static DEVICE Fp4Slab of_rows(u32 first) {
        u32 row = first + lane_row();
        // Hoisted out of the loop over tiles, the parts of these would take registers from the mainloop.
        asm volatile("" : "+r"(row));
        return {kept(swizzled<ROW_BYTES>(row * ROW_BYTES) + lane_col()), kept(row * 4), Fp4Table::kept_ones()};
    }

    DEVICE u32 block_address(u32 half, u32 block) const { return (codes ^ block * BLOCK_BYTES) + half * 8 * ROW_BYTES; }
    DEVICE u32 read_scales(u32 half) const { return __float_as_uint(load_shared_f32(scales + half * 8 * 4)); }
    DEVICE u8 read_scale(u32 half, u32 block) const { return read_scales(half) >> 8 * block; }

    // Four codes for each register of the operand. Reading them as they lie needs no repacked weights.
    DEVICE void read(u32 (&words)[4], u32 block) const {
        UNROLL for (u32 i = 0; i < 4; ++i)
            words[i] = load_shared_u16(block_address(i % 2, block) + i / 2 * BLOCK_BYTES / 2);
    }

    DEVICE void convert(u32 (&words)[4], u32 upper_step, u32 lower_step) const {
        const Fp4Table tables[] = {Fp4Table(upper_step), Fp4Table(lower_step)};
        UNROLL for (u32 i = 0; i < 4; ++i)
            words[i] = tables[i % 2].convert(words[i], ones);
    }

    DEVICE bool needs_scale(u32 half, u32 block) const {
        return ::needs_scale(load_shared_i32x4(block_address(half, block) - lane_col()), read_scale(half, block));
    }

    // Finds a window for a row's scales, keeping the present one if that will do, and their steps in it. Each lane
    // of a quad looks at one block. A dead row holds whatever was there before, which must steer nothing.
    DEVICE bool fit(u32 half, bool is_live, u32& window, u32& steps) const {
        const u32 block = lane_index() % 4, code = read_scale(half, block);
        const bool counts = needs_scale(half, block) && is_live;
        u32 low = counts ? code : 0xff, high = counts ? code : 0;
        UNROLL for (u32 partner = 1; partner < 4; partner *= 2) {
            low = smaller(low, __shfl_xor_sync(ALL_LANES, low, partner));
            high = larger(high, __shfl_xor_sync(ALL_LANES, high, partner));
        }
        if (!window_holds(window, low, high)) window = window_around((low + high) / 2);
        steps = counts ? (code - window) % WINDOW_STEPS << 8 * block : 0;
        UNROLL for (u32 partner = 1; partner < 4; partner *= 2)
            steps |= __shfl_xor_sync(ALL_LANES, steps, partner);
        return window_holds(window, low, high);
    }
};
