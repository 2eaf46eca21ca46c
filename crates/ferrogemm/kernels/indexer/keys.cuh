// Which keys a row sees, and where they lie in a paged cache. Whatever comes from device memory is clamped here.
// `Table::IS_CSR` is a constant, so that dense tables pay nothing for CSR.
#pragma once
#include "common/page_list.cuh"

struct Range { i32 start, length; };

template <bool PAGED, class Volatility = Settled>
DEVICE Range range_of(const Parameters& parameters, u32 sequence, u32 step) {
    const Ranges& ranges = parameters.ranges;
    i32 start = 0, end;
    if constexpr (Table::IS_CSR) end = listed_keys<Volatility>(parameters.pages.list, sequence).count;
    else end = larger(read_index<Volatility, i32>(byte_address(ranges.ends, 0, sequence, step)), 0);
    if constexpr (PAGED) end -= ranges.first_shortfall - i32(step) * ranges.shortfall_step;
    else start = clamp(element<i32>(ranges.starts, 0, sequence, step), 0, ranges.keys);
    return {start, clamp(smaller(end, ranges.keys) - start, 0, ranges.longest)};
}

template <bool PAGED> DEVICE Range range_of_row(const Parameters& parameters, u32 row) {
    return range_of<PAGED>(parameters, row / parameters.ranges.steps, row % parameters.ranges.steps);
}

struct Place { u32 page, offset; };

// The page is as the table has it, so nothing waits for that read yet.
template <class Volatility = Settled> DEVICE Place listed_place(const Pages& pages, u32 sequence, u32 key) {
    const PageList& list = pages.list;
    u32 before = key / list.size, entry = before;
    // An early read may find another offset than the one that the length came from.
    if constexpr (Table::IS_CSR)
        entry = smaller<u32>(clamped_entry<Volatility>(list.offsets, sequence, list.listed) + before, list.listed - 1);
    return {read_index<Volatility, u32>(entry_address(list, sequence, entry)), key - before * list.size.value};
}

DEVICE Place clamped(const Pages& pages, Place place) { return {clamped_page(pages.list, place.page), place.offset}; }
DEVICE Place place_of(const Pages& pages, u32 sequence, u32 key) {
    return clamped(pages, listed_place(pages, sequence, key));
}
