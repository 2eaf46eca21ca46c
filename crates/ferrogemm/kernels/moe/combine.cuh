// Adds up each token's rows, plus their biases and times their weights, in slot order and in FP32.
#pragma once
#include "moe/slots.cuh"

// Steps through a token's rows, then on to the next columns. Loads run ahead along this one
// sequence, so as many are in flight for a token with one local expert as for one with eight.
struct SlotCursor {
    u32 index, col;

    // True when it has left a column.
    DEVICE bool advance(u32 count, u32 step) {
        const bool wraps = ++index == count;
        if (wraps) index = 0, col += step;
        return wraps;
    }
};

// A shared expert is one more slot after the token's own. Its rows follow those of all other slots.
template <class Config> DEVICE void collect_results(const Parameters& parameters, LiveSlots& slots) {
    const SlotTable& table = parameters.slots;
    f32 weight = is_present<typename Config::Input> ? own_weight<typename Config::Input>(parameters) : 1;
    u32 row = own_row<Config>(parameters);
    if (Config::ADDS_SHARED && threadIdx.x == table.top_k) {
        row = table.tokens * table.top_k + blockIdx.x;
        weight = 1;
        if constexpr (is_present<typename Config::Weight>)
            weight = to_f32(element<typename Config::Weight>(parameters.shared_weights, 0, 0, blockIdx.x));
    }
    LiveExperts<Config>::collect(parameters, row);
    slots.collect(parameters, row, weight);
}

// A chunk of the bias of one slot's expert.
template <class Config, class Bias = typename Config::Bias> struct SlotBias {
    Chunk<Bias, Config::CHUNK> terms;

    DEVICE void load(const Parameters& parameters, SlotCursor at) {
        terms = GlobalMatrix<Bias, Config::VECTORS>::of(parameters.bias, 0, parameters.sorting.experts, parameters.cols)
                    .template load<Config::CHUNK>(LiveExperts<Config>::at(at.index), at.col);
    }

    DEVICE f32 plus(u32 i, f32 value) const { return __fadd_rn(value, to_f32(terms[i])); }
};

template <class Config> struct SlotBias<Config, Absent> {
    DEVICE void load(const Parameters&, SlotCursor) {}
    DEVICE f32 plus(u32, f32 value) const { return value; }
};

template <class Config> DEVICE void combine(const Parameters& parameters) {
    using Row = typename Config::Row;
    using Output = typename Config::Output;
    constexpr u32 CHUNK = Config::CHUNK, IN_FLIGHT = !Config::VECTORS ? 2 : is_present<typename Config::Bias> ? 4 : 8;
    __shared__ LiveSlots slots;
    const SlotTable& table = parameters.slots;
    const u32 token = blockIdx.x, cols = parameters.cols, step = gridDim.y * Config::THREADS * CHUNK;
    const auto rows = GlobalMatrix<Row, Config::VECTORS>::of(parameters.source, 0, table.rows, cols);
    const auto out = GlobalMatrix<Output, Config::VECTORS>::of(parameters.target, 0, table.tokens, cols);
    begin_step();
    collect_results<Config>(parameters, slots);

    const u32 count = slots.count;
    SlotCursor loading{0, (blockIdx.y * Config::THREADS + threadIdx.x) * CHUNK}, adding = loading;
    if (count == 0) {
        NO_UNROLL for (u32 col = adding.col; col < cols; col += step)
            out.store(token, col, Chunk<Output, CHUNK>{});
        return;
    }
    f32 sums[CHUNK] = {};
    NO_UNROLL while (adding.col < cols) {
        Chunk<Row, CHUNK> chunks[IN_FLIGHT];
        SlotBias<Config> biases[IN_FLIGHT];
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part, loading.advance(count, step)) {
            chunks[part] = rows.template load<CHUNK>(slots.rows[loading.index], loading.col);
            biases[part].load(parameters, loading);
        }
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part) {
            const u32 col = adding.col;
            UNROLL for (u32 i = 0; i < CHUNK; ++i)
                sums[i] =
                    __fmaf_rn(slots.weights[adding.index], biases[part].plus(i, to_f32(chunks[part][i])), sums[i]);
            if (adding.advance(count, step)) {
                out.store(token, col, Chunk<Output, CHUNK>::rounded([&](u32 i) { return sums[i]; }));
                UNROLL for (f32& sum : sums)
                    sum = 0;
            }
        }
    }
}
