// Reads indices from device memory. The struct `IndexRow` is generated from Rust.
#pragma once
#include "common/strided.cuh"

// As the `Volatility` of a function that reads indices: for ordinary reads, and for those made while the previous kernel may
// still be writing.
struct Settled { template <class T> using Of = T; };
struct Early { template <class T> using Of = volatile T; };

template <class Volatility, class T> DEVICE T read_index(u64 address) {
    return *global_pointer<typename Volatility::template Of<T>>(address);
}

// An entry, or `count` if it is not one of 0 to `count - 1`. With no branch on its type, other loads do not wait for it.
template <class Volatility = Settled> DEVICE u32 entry_or_end(const IndexRow& row, u32 index, u32 count) {
    const u64 address = row.address + index * row.entry_bytes;
    const u32 low = read_index<Volatility, u32>(address);
    const u32 high = read_index<Volatility, u32>(address + row.is_i64 * sizeof(u32));
    return high * row.is_i64 == 0 ? smaller(low, count) : count;
}
