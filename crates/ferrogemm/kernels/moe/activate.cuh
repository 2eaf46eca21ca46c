// SwiGLU and block quantization as a pass of their own, with the arithmetic of `gemm/epilogue/gated.cuh`.
#pragma once
#include "common/block_scale.cuh"
#include "common/swiglu.cuh"
#include "moe/slots.cuh"

// A team of lanes takes one block of scales at a time, out of all the token's rows.
template <class Config> DEVICE void activate(const Parameters& parameters) {
    using Input = typename Config::Input;
    constexpr u32 CHUNK = Config::CHUNK, TEAM = SCALE_BLOCK / CHUNK, TEAMS = Config::THREADS / TEAM, IN_FLIGHT = 2;
    __shared__ LiveSlots slots;
    const Gating& gating = parameters.gating;
    auto gates = GlobalMatrix<Input, Config::VECTORS>::of(parameters.source, 0, parameters.slots.rows, parameters.cols),
         ups = gates;
    gates.address += gating.first_gate * gates.col_bytes;
    ups.address += gating.first_up * ups.col_bytes;
    const QuantizedRows rows{parameters, slots};
    begin_step();
    slots.collect(parameters, LiveSlots::own_row(parameters.slots));

    const u32 per_row = ceil_div(parameters.cols, SCALE_BLOCK), count = slots.count, step = gridDim.y * TEAMS;
    NO_UNROLL for (u32 first = blockIdx.y * TEAMS; first < count * per_row; first += IN_FLIGHT * step) {
        Chunk<Input, CHUNK> gate[IN_FLIGHT], up[IN_FLIGHT];
        u32 indices[IN_FLIGHT], cols[IN_FLIGHT];
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part) {
            const u32 block = first + part * step + threadIdx.x / TEAM;
            indices[part] = block / per_row;
            cols[part] = block % per_row * SCALE_BLOCK + threadIdx.x % TEAM * CHUNK;
            const u32 row = indices[part] < count ? slots.rows[indices[part]] : NO_ROW;
            gate[part] = gates.template load<CHUNK>(row, cols[part]);
            up[part] = ups.template load<CHUNK>(row, cols[part]);
        }
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part) {
            if (first + part * step >= count * per_row) break;
            f32 outputs[CHUNK];
            Amax<f32> amax;
            UNROLL for (u32 i = 0; i < CHUNK; ++i) {
                f32 one_gate = to_f32(gate[part][i]), one_up = to_f32(up[part][i]);
                if constexpr (Config::CLAMPS) clamp_gate_and_up(one_gate, one_up, gating.limit);
                outputs[i] = swiglu(one_gate, one_up);
                amax.include(outputs[i]);
            }
            amax.merge_lanes<TEAM>();
            const BlockScale scale = BlockScale::of(amax, false);
            const auto values = Chunk<e4m3, CHUNK>::rounded([&](u32 i) { return scale.apply(outputs[i]); });
            if (indices[part] < count) rows.store(indices[part], cols[part], values, scale.scale);
        }
    }
}
