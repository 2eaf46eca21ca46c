// W4A8 for many tokens. MXFP4 weights lie along the tile's columns, and a warpgroup restates each stage of them as
// E4M3, exactly and in place. The consumers then multiply as for FP8.
//
// E4M3 has room for FP4 times twelve neighbouring powers of two. So each weight row has a window of twelve scales
// around a unit. A block's step inside the window goes into its values, and the row's totals count in that unit.
#pragma once
#include "common/fp4_table.cuh"
#include "gemm/sm90/tile_scales.cuh"
#include "ptx/small_copies.cuh"
#include "ptx/tma.cuh"

// What consumers must know of a stage in which a row's unit changes, or its scales lie too far apart for any.
template <class Config> struct StageNotes {
    // Four E8M0 factors that a column's blocks still lack, and then its units before and after the stage.
    static constexpr u32 COL_BYTES = 8, UNIT_BEFORE = 4, UNIT_AFTER = 5, FLAGS = Config::tile_cols * COL_BYTES;
    u32 address;

    DEVICE u8 read(u32 col, u32 byte) const { return load_shared_byte(address + col * COL_BYTES + byte); }
    DEVICE bool is_irregular() const { return __float_as_uint(load_shared_f32(address + FLAGS)) != 0; }
};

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

// Adds such a stage to the totals, one block at a time. The whole warpgroup calls this.
template <class Config, u32 SLABS>
DEVICE void add_irregular_stage(Fragment<Config>& total, const Stages<Config>& stages, auto row_scale) {
    using Notes = StageNotes<Config>;
    const Notes notes{kept(stages.b_scales() + lane_col() * Notes::COL_BYTES)};
    const auto rescale = [&](auto code_of) {
        UNROLL for (u32 i = 0; i < total.VALUES; ++i) {
            const f32 factor = __uint_as_float(code_of(value_col(i)) << 23);
            UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                total.values[slab][i] = __fmul_rn(total.values[slab][i], factor);
            // Keeps the assembler from reading all notes first, into registers that are not there.
            if (i % 8 == 7) __syncwarp();
        }
    };
    rescale([&](u32 col) -> u32 { return notes.read(col, Notes::UNIT_BEFORE); });
    const MmaOperand<true> a(stages.a() + total.first_slab_row() * LINE_BYTES), b(stages.b());
    NO_UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab) {
            f32 partial[Fragment<Config>::VALUES];
            wgmma_fence();
            Config::mma(partial, a.descriptor(slab * total.SLAB_STRIDE, block), b.descriptor(0, block), false);
            wgmma_commit();
            wgmma_wait<0>();
            pin(partial);
            UNROLL for (u32 i = 0; i < total.VALUES; ++i) {
                const f32 scale = __fmul_rn(row_scale(slab, i), to_f32(e8m0{notes.read(value_col(i), block)}));
                f32& sum = total.values[slab][i];
                sum = __fmaf_rn(partial[i], scale, sum);
                asm volatile("" : "+f"(sum));
                if (i % 4 == 3) __syncwarp();
            }
        }
    }
    rescale([&](u32 col) -> u32 { return 2 * E8M0_ONE - notes.read(col, Notes::UNIT_AFTER); });
}
