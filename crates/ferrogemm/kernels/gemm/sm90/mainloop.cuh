// The wgmma mainloop: the products of one tile, summed over K, in the registers of one consumer warpgroup.
#pragma once
#include "gemm/sm90/col_scales.cuh"
#include "gemm/sm90/irregular_stage.cuh"

// The tensor cores keep the totals, so their work runs back to back. For 16-bit inputs those are FP32.
template <class Config> struct DirectSum {
    template <u32 SLABS> static DEVICE void run(Fragment<Config>& total, Stages<Config>& stages, i32 k_count) {
        static_assert(Config::col_steps == 1);
        Stages<Config> previous = stages;
        NO_UNROLL for (i32 k = 0; k < k_count; ++k) {
            stages.wait_until_full();
            MmaOperand<Config::a_is_k_major> a(stages.a() + total.first_slab_row() * LINE_BYTES);
            MmaOperand<Config::b_is_k_major> b(stages.b());
            UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                pin(total.values[slab]);
            wgmma_fence();
            UNROLL for (u32 step = 0; step < MMAS_PER_LINE; ++step) {
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
                    Config::mma(total.values[slab], a.descriptor(slab * total.SLAB_STRIDE, step), b.descriptor(0, step),
                                true);
            }
            wgmma_commit();
            wgmma_wait<1>();
            if (k > 0) previous.release();
            previous = stages;
            stages.advance();
        }
        wgmma_wait<0>();
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab)
            pin(total.values[slab]);
        if (k_count > 0) previous.release();
    }
};

// The address of one part of the current stage. Stepping it is quicker than deriving it from the slot.
template <class Config, u32 STEP> struct StagePart {
    u32 address;

    DEVICE void advance(const Stages<Config>& stages) {
        address += stages.slot == Config::stages - 1 ? STEP - Config::stages * STEP : STEP;
    }
};

// FP8 inputs: the tensor cores keep only about 14 bits of a sum, so each 128 of K is summed apart, then
// promoted: scaled and added to the FP32 total. One warpgroup does that while another multiplies.
template <class Config> struct PromotedSum {
    using Layout = SharedLayout<Config>;
    static constexpr u32 MMA_COLS = Config::tile_cols / Config::col_steps;
    static constexpr u32 VALUES = MMA_COLS / 2;
    using Cols = ColScales<Config, MMA_COLS>;
    static constexpr bool SCALE_PER_COLUMN = Cols::PER_COLUMN;
    static_assert(Config::col_steps == 1 || MMA_COLS % Cols::SPAN == 0);

    // Scales are read ahead of the products. The assembler would put later reads between the first
    // two instructions of a step, where the tensor cores would wait for them.
    template <u32 SLABS> struct Scales {
        Cols cols[Config::col_steps];
        f32 rows[SLABS][2] = {};

        DEVICE void read_rows(const Fragment<Config>& total, u32 address, u32 slab) {
            if constexpr (Config::a_scales_stages) {
                UNROLL for (u32 half = 0; half < 2; ++half)
                    rows[slab][half] = load_shared_f32(
                        address + (total.warp_row(slab) + lane_row() + half * 8) / Config::a_scale_span * 4);
            }
        }

        // With a scale per column there are no registers for more than one slab's.
        DEVICE void read(const Fragment<Config>& total, u32 address) {
            UNROLL for (u32 slab = 0; slab < (SCALE_PER_COLUMN ? 1 : SLABS); ++slab)
                read_rows(total, address, slab);
            UNROLL for (u32 col_step = 0; col_step < Config::col_steps; ++col_step)
                cols[col_step].read(address + Layout::A_SCALE_BYTES, col_step * MMA_COLS);
        }

        DEVICE f32 of(u32 slab, u32 col_step, u32 value) const {
            return scale_product<Config::a_scales_stages, Config::b_scales_stages>(
                rows[slab][value_row(value) / 8], cols[col_step].of(value));
        }
    };

    // A warpgroup's steps form a chain, so it finds and tests the next stage while its products run.
    template <u32 SLABS> static DEVICE void run(Fragment<Config>& total, Stages<Config>& stages, i32 k_count) {
        StagePart<Config, (Layout::A_BYTES + Layout::B_BYTES) / 16> operands{
            MmaOperand<true>(stages.a()).encoded_address};
        StagePart<Config, Layout::A_SCALE_BYTES + Layout::B_SCALE_BYTES> stage_scales{stages.a_scales()};
        const auto scales_address = [&] {
            if constexpr (Layout::HAS_EARLY_ROW_SCALES) return stages.early_row_scales();
            else return stage_scales.address;
        };
        const auto is_irregular = [&] {
            return Layout::RESTATES_COLS
                   && StageNotes<Config>{stage_scales.address + Layout::A_SCALE_BYTES}.is_irregular();
        };
        const auto advance = [&] { operands.advance(stages), stage_scales.advance(stages), stages.advance(); };
        NO_UNROLL for (i32 k = 0; k < k_count;) {
            stages.wait_until_full();
            if constexpr (Layout::RESTATES_COLS) {
                if (is_irregular()) {
                    Scales<SLABS> scales;
                    scales.read(total, scales_address());
                    add_irregular_stage<Config, SLABS>(total, stages, [&](u32 slab, u32 i) {
                        return scales.of(slab, 0, i);
                    });
                    stages.release();
                    advance(), ++k;
                    continue;
                }
            }
            bool can_go_on;
            NO_UNROLL do {
                const Stages<Config> current = stages;
                const auto a = MmaOperand<true>::encoded(operands.address + total.first_slab_row() * LINE_BYTES / 16);
                const auto b = MmaOperand<true>::encoded(operands.address + Layout::A_BYTES / 16);
                Scales<SLABS> scales;
                scales.read(total, scales_address());

                UNROLL for (u32 step = 0; step < Config::col_steps * SLABS; ++step) {
                    const u32 col_step = step / SLABS, slab = step % SLABS;
                    const bool is_last = step == Config::col_steps * SLABS - 1;
                    if (SCALE_PER_COLUMN && slab > 0) scales.read_rows(total, stage_scales.address, slab);
                    f32 partial[VALUES];
                    wgmma_fence();
                    UNROLL for (u32 part = 0; part < MMAS_PER_LINE; ++part)
                        Config::mma(partial, a.descriptor(slab * total.SLAB_STRIDE, part),
                                    b.descriptor(col_step * MMA_COLS, part), part > 0);
                    wgmma_commit();
                    if (is_last) {
                        advance();
                        can_go_on = stages.is_full() && !is_irregular();
                    }
                    wgmma_wait<0>();
                    pin(partial);
                    if (is_last) current.release();
                    UNROLL for (u32 i = 0; i < VALUES; ++i) {
                        f32& sum = total.values[slab][col_step * VALUES + i];
                        sum = __fmaf_rn(partial[i], scales.of(slab, col_step, i), sum);
                        // Else the next step is issued first, into a second set of registers.
                        asm volatile("" : "+f"(sum));
                    }
                }
            } while (++k < k_count && can_go_on);
        }
    }
};

// Multiplies only the first `live_slabs` slabs, so that work follows live rows.
template <class Config, u32 SLABS = Config::row_steps>
DEVICE void mainloop(Fragment<Config>& total, Stages<Config>& stages, u32 live_slabs, i32 k_count) {
    if constexpr (SLABS == 0) {
        NO_UNROLL for (i32 k = 0; k < k_count; ++k, stages.advance()) {
            stages.wait_until_full();
            stages.release();
        }
    } else if (live_slabs < SLABS) {
        mainloop<Config, SLABS - 1>(total, stages, live_slabs, k_count);
    } else {
        Config::template Sum<Config>::template run<SLABS>(total, stages, k_count);
    }
}

// Multiplies with the fewest steps of width that cover the live columns, so that work follows them.
template <class Config, u32 FEWEST = 1, u32 MOST = Config::tile_cols / Config::width_step>
DEVICE void multiply_narrowest(auto& sum, i32 cols) {
    constexpr u32 MIDDLE = (FEWEST + MOST) / 2;
    if constexpr (FEWEST == MOST) sum.template multiply_stages<MOST * Config::width_step>();
    else if (cols > i32(MIDDLE * Config::width_step)) multiply_narrowest<Config, MIDDLE + 1, MOST>(sum, cols);
    else multiply_narrowest<Config, FEWEST, MIDDLE>(sum, cols);
}
