// A stage of restated weights in which a row's unit changes, or its scales lie too far apart for any. See
// `fp4_restater.cuh`.
#pragma once
#include "common/fp4_table.cuh"
#include "common/fragment.cuh"
#include "gemm/sm90/stages.cuh"
#include "ptx/small_copies.cuh"

// What the restating warps tell the consumers of each stage.
template <class Config> struct StageNotes {
    // Four E8M0 factors that a column's blocks still lack, and then its units before and after the stage.
    static constexpr u32 COL_BYTES = 8, UNIT_BEFORE = 4, UNIT_AFTER = 5, FLAGS = Config::tile_cols * COL_BYTES;
    static_assert(FLAGS + VECTOR_BYTES == Config::note_bytes || Config::restating_warps == 0);
    u32 address;

    DEVICE u8 read(u32 col, u32 byte) const { return load_shared_byte(address + col * COL_BYTES + byte); }
    DEVICE bool is_irregular() const { return __float_as_uint(load_shared_f32(address + FLAGS)) != 0; }
};

// Adds the stage to the totals, one block at a time. The whole warpgroup calls this.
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
