// W4A8 for many tokens. MXFP4 weights lie along the tile's columns, and a warpgroup restates each stage of them as
// E4M3, exactly and in place. The consumers then multiply as for FP8.
//
// E4M3 has room for FP4 times twelve neighbouring powers of two. So each weight row has a window of twelve scales
// around a unit. A block's step inside the window goes into its values, and the row's totals count in that unit.
#pragma once
#include "gemm/sm90/irregular_stage.cuh"
#include "gemm/sm90/tile_scales.cuh"
#include "ptx/tma.cuh"

// One thread for each row of weights.
template <class Config> struct Fp4Restater {
    static constexpr u32 ROW_BYTES = LINE_BYTES / 2, STEPS = 12, STEPS_BELOW = 5;
    // Of the scales that are summed together, as in a swapped tile. The tensor cores would truncate smaller terms.
    static constexpr u32 WIDEST_SPAN = 7;
    static_assert(Config::tile_cols == Config::restating_warps * WARP_SIZE && STAGE_BLOCKS == 4);

    static DEVICE void run(TileQueue tiles, Stages<Config> stages, u32 warp) {
        const u32 row = warp * WARP_SIZE + lane_index();
        TileScales<Config> tile_scales(stages.shared());
        for (; tiles.wait(); tiles.pop()) {
            const i32 cols = tiles.front().cols;
            // Zero until the first stage sets it.
            u32 unit = 0;
            NO_UNROLL for (i32 left = tiles.front().k_count; left > 0; --left, stages.advance()) {
                stages.landing_barrier().wait(stages.parity);
                restate(stages, row, i32(row) < cols, unit);
            }
            tile_scales.wait_until_empty();
            store_shared(tile_scales.of_cols() + row * 4, unit << 23);
            tile_scales.full_barrier().arrive();
            tile_scales.advance();
        }
    }

    static DEVICE void restate(const Stages<Config>& stages, u32 row, bool is_live, u32& unit) {
        // Hoisted out of the loop, the addresses would take registers that the codes need.
        asm volatile("" : "+r"(row));
        const u32 source = stages.b() + swizzled<ROW_BYTES>(row * ROW_BYTES);
        const u32 scales = __float_as_uint(load_shared_f32(stages.scale_words() + row * WORD_BYTES)), before = unit;
        u32 steps = scales - (unit - STEPS_BELOW) * EVERY_BYTE, lacking = unit * EVERY_BYTE;
        bool is_regular = true;
        // A scale outside the window sets a higher bit of its byte, and so does one that is far from the first.
        const u32 outside = (steps | steps + (16 - STEPS) * EVERY_BYTE) & 0xf0f0f0f0,
                  apart = scales - (__byte_perm(scales, 0, 0) - (WIDEST_SPAN / 2) * EVERY_BYTE)
                          & ~(WIDEST_SPAN * EVERY_BYTE);
        if (before == 0 || (outside | apart) != 0) {
            const bool fits = refit(source, scales, is_live, unit, steps, lacking);
            is_regular = fits && (before == 0 || unit == before);
        }

        int4 blocks[STAGE_BLOCKS];
        UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block)
            blocks[block] = load_shared_i32x4(source ^ block * VECTOR_BYTES);
        // Every row's codes have been read before any is overwritten.
        sync_warps<Config::restating_warps>();

        using Notes = StageNotes<Config>;
        store_shared(stages.b_scales() + row * Notes::COL_BYTES, __uint_as_float(lacking),
                     __uint_as_float(before | unit << 8));
        const bool is_warp_regular = __all_sync(ALL_LANES, is_regular);
        if (elect_one()) store_shared_byte(stages.b_scales() + Notes::FLAGS + row / WARP_SIZE, !is_warp_regular);

        const u32 ones = Fp4Table::kept_ones(), target = stages.b() + swizzled<LINE_BYTES>(row * LINE_BYTES);
        UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
            const Fp4Table table(__byte_perm(steps, 0, 0x4440 + block) + 1 - STEPS_BELOW);
            const auto store = [&](u32 half, u32 first, u32 second) {
                const uint2 low = table.convert_eight(first, ones), high = table.convert_eight(second, ones);
                store_shared(target ^ (block * 2 + half) * VECTOR_BYTES, i32(low.x), low.y, high.x, high.y);
            };
            store(0, blocks[block].x, blocks[block].y), store(1, blocks[block].z, blocks[block].w);
        }
        fence_async_proxy();
        __syncwarp();
        if (elect_one()) stages.full_barrier().arrive();
        __syncwarp();
    }

    // Finds a unit for a row's scales, keeping the present one if that will do, and says whether its window holds
    // them. A block of zeros may have any finite scale, and a dead row must steer nothing.
    static DEVICE bool refit(u32 source, u32 scales, bool is_live, u32& unit, u32& steps, u32& lacking) {
        u32 counted = 0, low = 0xff, high = 0;
        NO_UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
            const u32 code = scales >> 8 * block & 0xff;
            if (is_live && needs_scale(load_shared_i32x4(source ^ block * VECTOR_BYTES), code))
                counted |= 0xffu << 8 * block, low = smaller(low, code), high = larger(high, code);
        }
        const auto holds = [&] { return low + STEPS_BELOW >= unit && high + STEPS_BELOW < unit + STEPS; };
        if (unit == 0 || !holds()) unit = nearest_safe_unit((low + high) / 2);
        const bool fits = holds() && high <= low + WIDEST_SPAN;
        if (!fits) unit = E8M0_ONE;
        const u32 codes = select_bits(counted, scales, unit * EVERY_BYTE), units = unit * EVERY_BYTE;
        steps = (fits ? codes : units) - units + STEPS_BELOW * EVERY_BYTE;
        lacking = fits ? units : codes;
        return fits;
    }
};
