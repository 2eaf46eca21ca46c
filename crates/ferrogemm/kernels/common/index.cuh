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

// An `i32` or `i64` that may still be on its way: nothing waits for it until `or_end`.
struct IndexEntry {
    u32 low = 0, high = 0, is_i64 = 0;

    // The loads are volatile, so they may come early. Else the compiler would let one depend on the other.
    DEVICE static IndexEntry of(const IndexRow& row, u32 index) {
        const u64 address = row.address + index * row.entry_bytes;
        return {read_index<Early, u32>(address), read_index<Early, u32>(address + row.is_i64 * sizeof(u32)),
                row.is_i64};
    }

    // Gives `count` for an entry that is not one of 0 to `count - 1`.
    DEVICE u32 or_end(u32 count) const { return high * is_i64 == 0 ? smaller(low, count) : count; }
};
