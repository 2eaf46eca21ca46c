// Reads offsets, lengths and page tables. Whatever comes from device memory is clamped here. The structs
// `IndexRow` and `PageList` are generated from Rust.
#pragma once
#include "common/divisor.cuh"
#include "common/index.cuh"

struct Extent { i32 first, count; };

template <class Volatility = Settled> DEVICE i32 clamped_entry(const IndexRow& row, u32 index, i32 most) {
    u64 address = row.address + index * row.entry_bytes;
    return clamp<i64>(row.is_i64 ? read_index<Volatility, i64>(address) : read_index<Volatility, i32>(address), 0,
                      most);
}

template <class Volatility = Settled> DEVICE Extent between_offsets(const IndexRow& offsets, u32 index, i32 most) {
    i32 first = clamped_entry<Volatility>(offsets, index, most);
    return {first, larger(clamped_entry<Volatility>(offsets, index + 1, most) - first, 0)};
}

// A sequence's first entry in its row of the table, and its number of keys.
template <class Volatility = Settled> DEVICE Extent listed_keys(const PageList& list, u32 sequence) {
    Extent keys{0, list.capacity};
    if (list.lengths.address != 0) keys.count = clamped_entry<Volatility>(list.lengths, sequence, list.capacity);
    if (list.offsets.address != 0) {
        Extent pages = between_offsets<Volatility>(list.offsets, sequence, list.listed);
        i64 count = i64(pages.count - 1) * list.size.value + smaller<u32>(keys.count, list.size.value);
        keys = {pages.first, i32(clamp<i64>(count, 0, list.capacity))};
    }
    return keys;
}

DEVICE u64 entry_address(const PageList& list, u32 sequence, u32 entry) {
    return list.table + sequence * list.row_bytes + entry * list.entry_bytes;
}

DEVICE u32 clamped_page(const PageList& list, i32 page) { return clamp(page, 0, list.count - 1); }
