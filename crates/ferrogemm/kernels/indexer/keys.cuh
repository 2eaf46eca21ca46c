// Which keys a row sees, and where they lie in a paged cache. Whatever comes from device memory is clamped here.
// `Table::IS_CSR` is a constant, so that dense tables pay nothing for CSR.
#pragma once
#include "common/strided.cuh"

struct Range { i32 start, length; };

// As the `Index` of the functions below, for reads while the previous kernel may still be writing.
using EarlyIndex = volatile i32;

template <class Index> DEVICE i32 csr_length(const Ranges& ranges, u32 sequence) {
    auto offset = [&](u32 index) { return clamp<i32>(element<Index>(ranges.starts, 0, index, 0), 0, ranges.listed); };
    const i32 pages = offset(sequence + 1) - offset(sequence);
    const i32 last = ranges.ends.address == 0 ? ranges.page_size : element<Index>(ranges.ends, 0, sequence, 0);
    const i64 length = i64(pages - 1) * ranges.page_size + clamp(last, 0, ranges.page_size);
    return clamp<i64>(length, 0, ranges.keys);
}

template <bool PAGED, class Index = i32> DEVICE Range range_of(const Ranges& ranges, u32 sequence, u32 step) {
    i32 start = 0, end;
    if constexpr (Table::IS_CSR) end = csr_length<Index>(ranges, sequence);
    else end = larger<i32>(element<Index>(ranges.ends, 0, sequence, step), 0);
    if constexpr (PAGED) end -= ranges.first_shortfall - i32(step) * ranges.shortfall_step;
    else start = clamp(element<i32>(ranges.starts, 0, sequence, step), 0, ranges.keys);
    return {start, clamp(smaller(end, ranges.keys) - start, 0, ranges.longest)};
}

template <bool PAGED> DEVICE Range range_of_row(const Ranges& ranges, u32 row) {
    return range_of<PAGED>(ranges, row / ranges.steps, row % ranges.steps);
}

struct Place { u32 page, offset; };

// The page is as the table has it, so nothing waits for that read yet.
template <class Index = i32> DEVICE Place listed_place(const Pages& pages, u32 sequence, u32 key) {
    u32 entry = __umul64hi(2 * key, pages.size_reciprocal);
    u32 col = entry;
    // An early read may find another offset than the one that the length came from.
    if constexpr (Table::IS_CSR)
        col = smaller<u32>(larger<i32>(element<Index>(pages.offsets, 0, 0, sequence), 0) + entry, pages.listed - 1);
    return {u32(element<Index>(pages.table, 0, sequence, col)), key - entry * pages.size};
}

DEVICE Place clamped(const Pages& pages, Place place) {
    return {u32(clamp(i32(place.page), 0, pages.count - 1)), place.offset};
}
DEVICE Place place_of(const Pages& pages, u32 sequence, u32 key) {
    return clamped(pages, listed_place(pages, sequence, key));
}
