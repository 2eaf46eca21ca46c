// A warp's 16 rows of MXFP4 weights in one stage.
#pragma once
#include "common/fp4_table.cuh"
#include "common/fragment.cuh"
#include "gemm/sm90/stages.cuh"

// Where a lane finds its two rows, which are eight apart. A block is the 32 values of one scale.
template <class Config> struct Fp4Slab {
    static constexpr u32 ROW_BYTES = Config::a_line_bytes, BLOCK_BYTES = BLOCK_K / 2, BLOCKS = ROW_BYTES / BLOCK_BYTES;
    // Of the lane's first codes, and of its first row's scales.
    u32 codes, scales;

    // Within a stage.
    static DEVICE Fp4Slab of_rows(u32 first) {
        u32 row = first + lane_row();
        // Hoisted out of the loop over tiles, the parts of these would take registers from the mainloop.
        asm volatile("" : "+r"(row));
        return {kept(swizzled<ROW_BYTES>(row * ROW_BYTES) + lane_col()), kept(row * WORD_BYTES)};
    }

    DEVICE Fp4Slab in(const Stages<Config>& stage) const { return {stage.a() + codes, stage.scale_words() + scales}; }

    DEVICE u32 block_address(u32 half, u32 block) const { return (codes ^ block * BLOCK_BYTES) + half * 8 * ROW_BYTES; }

    DEVICE u32 read_scales(u32 half, u32 slice) const {
        return __float_as_uint(load_shared_f32(scales + slice * Config::scale_word_bytes + half * 8 * WORD_BYTES));
    }

    DEVICE u8 read_scale(u32 half, u32 block) const {
        return read_scales(half, block / STAGE_BLOCKS) >> block % STAGE_BLOCKS * 8;
    }

    // Four codes for each register of an E4M3 operand. Reading them as they lie needs no repacked weights.
    DEVICE void read(u32 (&words)[4], u32 block) const {
        UNROLL for (u32 i = 0; i < 4; ++i)
            words[i] = load_shared_u16(block_address(i % 2, block) + i / 2 * BLOCK_BYTES / 2);
    }

    DEVICE bool needs_scale(u32 half, u32 block) const {
        return ::needs_scale(load_shared_i32x4(block_address(half, block) - lane_col()), read_scale(half, block));
    }

    DEVICE f32 factor(u32 half, u32 block) const {
        return needs_scale(half, block) ? to_f32(e8m0{read_scale(half, block)}) : 1;
    }
};
