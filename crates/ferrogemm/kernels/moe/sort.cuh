// A counting sort of slots by expert. Every block counts all slots and places its own, so no block
// waits for another. The order among an expert's rows may vary; no result depends on it.
#pragma once
#include "common/warp_scan.cuh"
#include "moe/slots.cuh"

template <class Config> struct Sorter {
    const SlotTable& table;
    const Sorting& sorting;
    // A thread keeps to one slot of every so-many-th token.
    u32 token_step, first_token, slot;

    DEVICE explicit Sorter(const Parameters& parameters) : table(parameters.slots), sorting(parameters.sorting) {
        token_step = Config::THREADS / table.top_k;
        first_token = threadIdx.x / table.top_k;
        slot = threadIdx.x - first_token * table.top_k;
        if (first_token == token_step) first_token = table.tokens;
    }

    // Visits this thread's slots among the tokens from `begin` to `end`.
    template <u32 IN_FLIGHT, class F> DEVICE void for_each_slot(u32 begin, u32 end, F visit) const {
        using Id = typename Config::Id;
        u64 address = byte_address(sorting.ids, 0, begin + first_token, slot),
            step = token_step * sorting.ids.row_bytes;
        NO_UNROLL for (u32 token = begin + first_token; token < end; token += IN_FLIGHT * token_step) {
            Id ids[IN_FLIGHT];
            UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i, address += step)
                ids[i] = token + i * token_step < end ? *global_pointer<Id>(address) : -1;
            UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) { visit(token + i * token_step, local_expert(sorting, ids[i])); }
        }
    }

    // Gives rows to the slots of the tokens from `begin` to `end`, and returns the last that this
    // thread gave. The whole block calls it.
    DEVICE u32 place(u32 begin, u32 end) const {
        extern __shared__ u32 counters[];
        const u32 experts = sorting.experts;
        // Each kind has a spare counter for other devices' experts, which saves a branch.
        u32 *earlier = counters, *later = counters + experts + 1;
        NO_UNROLL for (u32 i = threadIdx.x; i < 2 * (experts + 1); i += Config::THREADS)
            counters[i] = 0;
        __syncthreads();
        begin_step();

        for_each_slot<8>(0, table.tokens,
                         [&](u32 token, u32 expert) { atomicAdd(&(token < begin ? earlier : later)[expert], 1); });
        __syncthreads();

        if (threadIdx.x < WARP_SIZE) {
            const u32 share = ceil_div(experts, WARP_SIZE), first = threadIdx.x * share,
                      last = smaller(first + share, experts);
            auto rows_of = [&](u32 expert) {
                return (larger(earlier[expert] + later[expert], sorting.least_rows) + sorting.alignment - 1)
                       & -sorting.alignment;
            };
            u32 rows = 0;
            NO_UNROLL for (u32 expert = first; expert < last; ++expert)
                rows += rows_of(expert);
            u32 start = running_sum(rows) - rows, *offsets = global_pointer<u32>(sorting.offsets);
            NO_UNROLL for (u32 expert = first; expert < last; ++expert) {
                if (blockIdx.x == 0) offsets[expert] = start;
                rows = rows_of(expert);
                earlier[expert] += start;
                start += rows;
            }
            if (blockIdx.x == 0 && threadIdx.x == WARP_SIZE - 1) offsets[experts] = start;
        }
        __syncthreads();

        u32 row = NO_ROW;
        for_each_slot<1>(begin, end, [&](u32 token, u32 expert) {
            row = expert < experts ? atomicAdd(&earlier[expert], 1) : NO_ROW;
            row_of_slot(table, token, slot) = row;
            if (table.row_tokens != 0 && row != NO_ROW) global_pointer<u32>(table.row_tokens)[row] = token;
        });
        return row;
    }
};

template <class Config> DEVICE void sort(const Parameters& parameters) {
    const u32 share = ceil_div(parameters.slots.tokens, gridDim.x),
              begin = smaller(blockIdx.x * share, parameters.slots.tokens);
    Sorter<Config>(parameters).place(begin, smaller(begin + share, parameters.slots.tokens));
}
