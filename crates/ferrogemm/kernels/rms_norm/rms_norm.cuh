// RMSNorm. LANES threads share a row, and each holds HELD chunks of it, LANES chunks apart. A longer row is
// several such sections.
#pragma once
#include "common/scaled_chunk.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/small_copies.cuh"

// A row's place along the leading axes.
struct RowPlace {
    u32 at_0, at_1 = 0, at_2 = 0, at_3 = 0;

    DEVICE RowPlace(const Parameters& parameters, u32 row) : at_0(row) {
        // Dense tensors have one axis, and divide nothing.
        if (row >= parameters.size_0) at_1 = row / parameters.size_0, at_0 = row % parameters.size_0;
        if (at_1 >= parameters.size_1) at_2 = at_1 / parameters.size_1, at_1 %= parameters.size_1;
        if (at_2 >= parameters.size_2) at_3 = at_2 / parameters.size_2, at_2 %= parameters.size_2;
    }

    DEVICE u64 address(const RowSteps& steps) const {
        return steps.address + at_0 * steps.bytes_0 + at_1 * steps.bytes_1 + at_2 * steps.bytes_2
               + at_3 * steps.bytes_3;
    }
};

// Every thread of a row gets the same bits.
template <u32 LANES> DEVICE f32 sum_of_row(f32 value) {
    UNROLL for (u32 distance = 1; distance < smaller(LANES, WARP_SIZE); distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    if constexpr (LANES > WARP_SIZE) {
        __shared__ f32 of_warp[LANES / WARP_SIZE];
        if (lane_index() == 0) of_warp[threadIdx.x / WARP_SIZE] = value;
        __syncthreads();
        value = of_warp[0];
        UNROLL for (u32 warp = 1; warp < LANES / WARP_SIZE; ++warp)
            value += of_warp[warp];
    }
    return value;
}

// The whole warp calls it.
template <class Config, class Values>
DEVICE void store_quantized(const Parameters& parameters, const RowPlace& place, u32 cols, u32 col, Values values) {
    using Results = ScaledChunk<e4m3, typename Config::Scale, Config::CHUNK>;
    const GlobalMatrix<e4m3, Config::VECTORS> out = {
        place.address(parameters.out), 0, parameters.out.col_bytes, 1, cols};
    Results::of(Amax<typename Config::Input>::of(values.words), [&](u32 index) {
        return values[index];
    }).store(out, 0, col, place.address(parameters.out_scales), parameters.out_scales.col_bytes);
}

template <class Config> DEVICE void rms_norm(const Parameters& parameters) {
    using Input = typename Config::Input;
    using Weight = typename Config::Weight;
    constexpr u32 LANES = Config::LANES, CHUNK = Config::CHUNK, HELD = Config::HELD;
    constexpr u32 STEP = LANES * CHUNK, SECTION = HELD * STEP;
    using Values = Chunk<Input, CHUNK>;

    const u32 row = blockIdx.x * (Config::THREADS / LANES) + threadIdx.x / LANES;
    const u32 first_col = threadIdx.x % LANES * CHUNK;
    const u32 end = Config::IS_LONG ? parameters.width : SECTION;
    // Threads past the last row have no columns, but take part in the shuffles.
    const u32 cols = row < parameters.rows ? parameters.width : 0;
    const RowPlace place(parameters, row);
    const auto row_of = [&](const RowSteps& steps) {
        return GlobalMatrix<Input, Config::VECTORS>{place.address(steps), 0, steps.col_bytes, 1, cols};
    };
    const auto x = row_of(parameters.x), residual = row_of(parameters.residual);
    const GlobalMatrix<Weight, Config::VECTORS> weight = {
        parameters.weight.address, 0, parameters.weight.col_bytes, 1, cols};
    // A model's weights have left L2 since its last step.
    if (Config::VECTORS && row == 0) {
        UNROLL for (u32 at = 0; at < HELD; ++at)
            if (first_col + at * STEP < cols)
                prefetch_to_l2(parameters.weight.address + (first_col + at * STEP) * sizeof(Weight));
    }
    if (parameters.allows_next_early) allow_next_kernel_if_small<4>();
    wait_for_previous_kernel();
    allow_next_kernel();

    Values values[HELD];
    Chunk<Weight, CHUNK> weights[HELD];
    const auto load_values = [&](u32 col) {
        UNROLL for (u32 at = 0; at < HELD; ++at)
            values[at] = x.template load<CHUNK>(0, col + at * STEP);
        if constexpr (Config::HAS_RESIDUAL) {
            UNROLL for (u32 at = 0; at < HELD; ++at) {
                const Values own = values[at], added = residual.template load<CHUNK>(0, col + at * STEP);
                values[at] = Values::rounded([&](u32 index) { return to_f32(own[index]) + to_f32(added[index]); });
            }
        }
    };
    const auto load_weights = [&](u32 col) {
        UNROLL for (u32 at = 0; at < HELD; ++at)
            weights[at] = weight.template load<CHUNK>(0, col + at * STEP);
    };

    // With few rows the time is all latency, so the weights travel together with the values. Without the
    // `__syncwarp`, the assembler moves their loads behind the first wait for a value.
    if constexpr (!Config::IS_LONG) load_weights(first_col);
    if constexpr (Config::VECTORS) __syncwarp();
    f32 squares = 0;
    NO_UNROLL for (u32 section = 0; section < end; section += SECTION) {
        load_values(section + first_col);
        UNROLL for (u32 at = 0; at < HELD; ++at) {
            UNROLL for (u32 index = 0; index < CHUNK; ++index) {
                const f32 value = to_f32(values[at][index]);
                squares = fmaf(value, value, squares);
            }
        }
    }
    const f32 scale = rsqrtf(fmaf(sum_of_row<LANES>(squares), parameters.inverse_width, parameters.eps));

    // Only now is anything written, so either output may replace either input.
    const auto out = row_of(parameters.out), sum = row_of(parameters.sum);
    NO_UNROLL for (u32 section = 0; section < end; section += SECTION) {
        const u32 col = section + first_col;
        if constexpr (Config::IS_LONG) load_values(col), load_weights(col);
        UNROLL for (u32 at = 0; at < HELD; ++at) {
            if constexpr (Config::HAS_RESIDUAL) sum.store(0, col + at * STEP, values[at]);
            const auto normalized = [&](u32 index) {
                return to_f32(values[at][index]) * scale * (parameters.offset + to_f32(weights[at][index]));
            };
            const Values result = Values::rounded(normalized);
            if constexpr (is_present<typename Config::Scale>)
                store_quantized<Config>(parameters, place, cols, col + at * STEP, result);
            else out.store(0, col + at * STEP, result);
        }
    }
}
