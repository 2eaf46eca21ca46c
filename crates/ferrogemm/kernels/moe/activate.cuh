// The activation as a pass of its own. For SwiGLU in block FP8 it has the arithmetic of `gemm/epilogue/gated.cuh`.
#pragma once
#include "moe/rows.cuh"

// A matrix whose rows hold gates and ups, in two halves or in turns. Without a gate they hold only ups.
template <class Config, class T> struct GatesAndUps {
    static constexpr u32 CHUNK = Config::CHUNK;
    using Matrix = GlobalMatrix<T, Config::VECTORS>;

    // What one chunk of activations is made from.
    struct Pairs {
        Chunk<T, CHUNK> first, second;

        DEVICE f32 gate(const Gating& gating, u32 i) const {
            if constexpr (Config::IS_INTERLEAVED) return in_pair(i, gating.first_gate);
            else return to_f32(first[i]);
        }

        DEVICE f32 up(const Gating& gating, u32 i) const {
            if constexpr (Config::IS_INTERLEAVED) return in_pair(i, gating.first_up);
            else return to_f32(second[i]);
        }

        DEVICE f32 in_pair(u32 i, bool is_odd) const {
            const Chunk<T, CHUNK> pairs = 2 * i < CHUNK ? first : second;
            const f32 even = to_f32(pairs[2 * i % CHUNK]), odd = to_f32(pairs[2 * i % CHUNK + 1]);
            return is_odd ? odd : even;
        }
    };

    Matrix gates, ups;

    DEVICE GatesAndUps(const Parameters& parameters, const Strided& matrix, u32 rows)
        : gates(Matrix::of(matrix, 0, rows, (Config::IS_INTERLEAVED ? 2 : 1) * parameters.cols)), ups(gates) {
        if constexpr (!Config::IS_INTERLEAVED) {
            gates.address += parameters.gating.first_gate * gates.col_bytes;
            ups.address += parameters.gating.first_up * ups.col_bytes;
        }
    }

    DEVICE Pairs load(u32 row, u32 col) const {
        if constexpr (Config::IS_INTERLEAVED)
            return {gates.template load<CHUNK>(row, 2 * col), gates.template load<CHUNK>(row, 2 * col + CHUNK)};
        else if constexpr (Config::IS_GATED)
            return {gates.template load<CHUNK>(row, col), ups.template load<CHUNK>(row, col)};
        else return {{}, ups.template load<CHUNK>(row, col)};
    }
};

// Finishes and activates one chunk of the live slot `index`. The whole warp calls it.
template <class Config>
DEVICE RowChunk<Config> activated(const Parameters& parameters, const LiveSlots& slots, u32 index, u32 col,
                                  const auto& projected) {
    constexpr u32 CHUNK = Config::CHUNK;
    const Gating& gating = parameters.gating;
    f32 gates[CHUNK], ups[CHUNK];
    UNROLL for (u32 i = 0; i < CHUNK; ++i)
        gates[i] = projected.gate(gating, i), ups[i] = projected.up(gating, i);
    // The product is linear, so weighing its result equals weighing its input.
    if constexpr (is_present<typename Config::Weight>) {
        UNROLL for (u32 i = 0; i < CHUNK; ++i)
            gates[i] = __fmul_rn(gates[i], slots.weights[index]), ups[i] = __fmul_rn(ups[i], slots.weights[index]);
    }
    if constexpr (is_present<typename Config::Bias>) {
        const GatesAndUps<Config, typename Config::Bias> biases(
            parameters, parameters.bias, parameters.sorting.experts);
        const auto bias = biases.load(LiveExperts<Config>::at(index), col);
        UNROLL for (u32 i = 0; i < CHUNK; ++i)
            gates[i] = __fadd_rn(gates[i], bias.gate(gating, i)), ups[i] = __fadd_rn(ups[i], bias.up(gating, i));
    }
    f32 outputs[CHUNK];
    Amax<f32> amax;
    UNROLL for (u32 i = 0; i < CHUNK; ++i) {
        if constexpr (Config::CLAMPS) clamp_gate_and_up(gates[i], ups[i], gating.limit);
        outputs[i] = Config::Activation::of(gates[i], ups[i], parameters.betas);
        amax.include(outputs[i]);
    }
    return RowChunk<Config>::of(amax, [&](u32 i) { return outputs[i]; });
}

// A team of lanes takes 128 columns at a time, out of all the token's rows.
template <class Config> DEVICE void activate(const Parameters& parameters) {
    using Projected = GatesAndUps<Config, typename Config::Input>;
    constexpr u32 CHUNK = Config::CHUNK, TEAM = SCALE_BLOCK / CHUNK, TEAMS = Config::THREADS / TEAM, IN_FLIGHT = 2;
    __shared__ LiveSlots slots;
    const Projected projected(parameters, parameters.source, parameters.slots.rows);
    begin_step();
    const u32 own = own_row<Config>(parameters);
    LiveExperts<Config>::collect(parameters, own);
    slots.collect(parameters, own, own_weight<typename Config::Weight>(parameters));

    const u32 per_row = ceil_div(parameters.cols, SCALE_BLOCK), count = slots.count, step = gridDim.y * TEAMS;
    NO_UNROLL for (u32 first = blockIdx.y * TEAMS; first < count * per_row; first += IN_FLIGHT * step) {
        typename Projected::Pairs pairs[IN_FLIGHT];
        u32 indices[IN_FLIGHT], cols[IN_FLIGHT];
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part) {
            const u32 block = first + part * step + threadIdx.x / TEAM;
            indices[part] = block / per_row;
            cols[part] = block % per_row * SCALE_BLOCK + threadIdx.x % TEAM * CHUNK;
            pairs[part] = projected.load(indices[part] < count ? slots.rows[indices[part]] : NO_ROW, cols[part]);
        }
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part) {
            if (first + part * step >= count * per_row) break;
            const auto chunk =
                activated<Config>(parameters, slots, smaller(indices[part], count - 1), cols[part], pairs[part]);
            if (indices[part] < count) store_in_row<Config>(parameters, slots, indices[part], cols[part], chunk);
        }
    }
}
