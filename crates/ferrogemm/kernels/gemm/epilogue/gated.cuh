// The epilogue that fuses SwiGLU and block quantization, straight from registers. A tile's left half holds
// 128 gates and its right half their ups, so four neighbouring lanes hold one whole block of the result.
#pragma once
#include "common/block_scale.cuh"
#include "common/chunk.cuh"
#include "common/quad.cuh"
#include "common/swiglu.cuh"
#include "common/fragment.cuh"

template <class Config> struct GatedStore {
    static constexpr u32 BLOCK = 128, OUTPUTS = Fragment<Config>::VALUES / 2;
    static_assert(Config::tile_cols == 2 * BLOCK && Config::row_steps == 1 && !Config::is_swapped);

    DEVICE GatedStore(u32, Barrier) {}

    DEVICE void store(const Parameters& parameters, const Tile& tile, Fragment<Config>& total) {
        if (tile.cols == 0 || i32(total.warp_row(0)) >= tile.rows) return;
        auto& values = total.values[0];
        if (parameters.gating.has_limit) {
            UNROLL for (u32 i = 0; i < OUTPUTS; ++i)
                clamp_gate_and_up(values[i], values[OUTPUTS + i], parameters.gating.limit);
        }

        u32 lane = lane_index();
        // Hoisted out of the loop over tiles, the addresses would take registers from the mainloop.
        asm volatile("" : "+r"(lane));
        UNROLL for (u32 half = 0; half < 2; ++half) {
            f32 outputs[OUTPUTS / 2];
            Amax<f32> amax;
            UNROLL for (u32 i = 0; i < OUTPUTS / 2; ++i) {
                u32 value = i / 2 * 4 + half * 2 + i % 2;
                outputs[i] = swiglu(values[value], values[OUTPUTS + value]);
                amax.include(outputs[i]);
            }
            amax.merge_lanes<QUAD>();
            const BlockScale scale = BlockScale::of(amax, false);

            const i32 row = total.warp_row(0) + lane / QUAD + half * 8;
            const u32 col = tile.col / 2;
            if (row < tile.rows && lane % QUAD == 0)
                element<f32>(parameters.out_scales, 0, tile.row + row, col / BLOCK) = scale.scale;
            const u64 address = byte_address(parameters.out, 0, tile.row + row, 0) + col + lane % QUAD * 16;
            UNROLL for (u32 part = 0; part < 2; ++part) {
                auto packed = Chunk<e4m3, 16>::rounded([&](u32 i) { return scale.apply(outputs[part * 16 + i]); });
                const uint4 run = contiguous_run(packed.words, lane);
                if (row < tile.rows) *global_pointer<uint4>(address + part * 64) = run;
            }
        }
    }

    DEVICE void finish() {}

    // A lane comes with two of every 8 bytes out of 64, and leaves with 16 in a row, so that
    // stores fill whole sectors.
    static DEVICE uint4 contiguous_run(u32 (&words)[QUAD], u32 lane) {
        transpose_quad(words, lane);
        constexpr u32 LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
        return {__byte_perm(words[0], words[1], LOW_HALVES), __byte_perm(words[2], words[3], LOW_HALVES),
                __byte_perm(words[0], words[1], HIGH_HALVES), __byte_perm(words[2], words[3], HIGH_HALVES)};
    }
};
