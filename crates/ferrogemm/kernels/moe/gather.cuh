// Quantizes each token once, unless it has the rows' format already, and writes it to the rows of its slots. If the
// first product gathers by itself, the token goes only to the row of its own number.
#pragma once
#include "moe/rows.cuh"
#include "moe/sort.cuh"

template <class Config> DEVICE void gather(const Parameters& parameters) {
    using Input = typename Config::Input;
    using Scale = typename Config::Scale;
    constexpr u32 CHUNK = Config::CHUNK, STEP = Config::THREADS * CHUNK, IN_FLIGHT = sizeof(Input) == 4 ? 2 : 4;
    __shared__ LiveSlots slots;
    const u32 token = blockIdx.x, cols = parameters.cols;
    u32 row;
    if constexpr (is_present<typename Config::Id>) {
        row = Sorter<Config>(parameters).place(token, token + 1);
    } else {
        begin_step();
        row = own_row<Config>(parameters);
    }
    const bool keeps_place = parameters.slots.row_tokens != 0;
    slots.collect(parameters, keeps_place && row != NO_ROW ? token : row);
    const u32 count = keeps_place ? smaller(slots.count, 1u) : slots.count;
    if (count == 0) return;

    const auto tokens = GlobalMatrix<Input, Config::VECTORS>::of(parameters.source, 0, parameters.slots.tokens, cols);
    NO_UNROLL for (u32 first = 0; first < cols; first += IN_FLIGHT * STEP) {
        Chunk<Input, CHUNK> chunks[IN_FLIGHT];
        Scale scales[IN_FLIGHT] = {};
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part) {
            const u32 col = first + part * STEP + threadIdx.x * CHUNK;
            chunks[part] = tokens.template load<CHUNK>(token, col);
            if (is_same<Input, e4m3> && col < cols)
                scales[part] = element<Scale>(
                    parameters.factors, 0, token / parameters.tokens_per_scale, col / RowChunk<Config>::BLOCK);
        }
        UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part) {
            if (first + part * STEP >= cols) break;
            RowChunk<Config> chunk;
            if constexpr (is_same<Input, typename Config::Row>) {
                chunk.values = chunks[part];
                if constexpr (is_same<Input, e4m3>) chunk.scale = scales[part];
            } else {
                Amax<Input> amax;
                UNROLL for (u32 i = 0; i < CHUNK; ++i)
                    amax.include(chunks[part][i]);
                chunk = chunk.of(amax, [&](u32 i) { return chunks[part][i]; });
            }
            NO_UNROLL for (u32 index = 0; index < count; ++index)
                store_in_row<Config>(parameters, slots, index, first + part * STEP + threadIdx.x * CHUNK, chunk);
        }
    }
}
