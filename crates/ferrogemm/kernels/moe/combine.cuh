// Adds up each token's rows, times their routing weights, in slot order and in FP32.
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

// Slots that were not sorted have the rows of their own numbers.
template <class Config> DEVICE u32 own_result(const Parameters& parameters) {
    const SlotTable& table = parameters.slots;
    if constexpr (is_present<typename Config::Id>) {
        const Sorting& sorting = parameters.sorting;
        const bool is_local =
            threadIdx.x < table.top_k
            && local_expert(sorting, element<typename Config::Id>(sorting.ids, 0, blockIdx.x, threadIdx.x))
                   < sorting.experts;
        return is_local ? blockIdx.x * table.top_k + threadIdx.x : NO_ROW;
    } else {
        return LiveSlots::own_row(table);
    }
}

template <class Config> DEVICE void combine(const Parameters& parameters) {
    using Output = typename Config::Output;
    constexpr u32 CHUNK = Config::CHUNK, IN_FLIGHT = Config::VECTORS ? 8 : 2;
    __shared__ LiveSlots slots;
    const SlotTable& table = parameters.slots;
    const u32 token = blockIdx.x, cols = parameters.cols, step = gridDim.y * Config::THREADS * CHUNK;
    const auto rows = GlobalMatrix<bf16, Config::VECTORS>::of(parameters.source, 0, table.rows, cols);
    const auto out = GlobalMatrix<Output, Config::VECTORS>::of(parameters.target, 0, table.tokens, cols);
    begin_step();
    const f32 weight = threadIdx.x < table.top_k
                           ? to_f32(element<typename Config::Input>(parameters.factors, 0, token, threadIdx.x))
                           : 0;
    slots.collect(parameters, own_result<Config>(parameters), weight);

    const u32 count = slots.count;
    SlotCursor loading{0, (blockIdx.y * Config::THREADS + threadIdx.x) * CHUNK}, adding = loading;
    if (count == 0) {
        NO_UNROLL for (u32 col = adding.col; col < cols; col += step)
            out.store(token, col, Chunk<Output, CHUNK>{});
        return;
    }
    f32 sums[CHUNK] = {};
    NO_UNROLL while (adding.col < cols) {
        Chunk<bf16, CHUNK> chunks[IN_FLIGHT];
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part, loading.advance(count, step))
            chunks[part] = rows.template load<CHUNK>(slots.rows[loading.index], loading.col);
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part) {
            const u32 col = adding.col;
            UNROLL for (u32 i = 0; i < CHUNK; ++i)
                sums[i] = __fmaf_rn(slots.weights[adding.index], to_f32(chunks[part][i]), sums[i]);
            if (adding.advance(count, step)) {
                out.store(token, col, Chunk<Output, CHUNK>::rounded([&](u32 i) { return sums[i]; }));
                UNROLL for (f32& sum : sums)
                    sum = 0;
            }
        }
    }
}
