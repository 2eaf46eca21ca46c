// Reads one entry of a description of row groups.
#pragma once
#include "common/strided.cuh"

template <class Entry = i32> DEVICE Entry read_entry(const RowGroupsView& groups, u32 index) {
    const u64 address = groups.address + index * groups.entry_bytes;
    // Ahead of the wait for the previous kernel, L1 may still hold an earlier call's entries.
    if (groups.is_settled) return *global_pointer<volatile Entry>(address);
    return *global_pointer<Entry>(address);
}

// Rows past the end repeat the last.
template <class Label> DEVICE Label read_label(const RowGroupsView& labels, u32 row) {
    return read_entry<Label>(labels, smaller<u32>(row, labels.rows - 1));
}

// Dead rows have `labels.count` whatever their labels, so they make one run and zeros only ever follow a group.
DEVICE i32 group_of_label(const RowGroupsView& labels, auto label) {
    return label == i32(label) ? smaller<u32>(u32(label) - labels.first_label, labels.count) : labels.count;
}
