// Reads any description of groups along K as a list of spans.
#pragma once
#include "common/chunk.cuh"
#include "common/warp_scan.cuh"

// One group's part of K.
struct Span {
    u32 start, len;
    // With the padding after it.
    u32 room;
    u32 first_block;

    // The group's part of an operand's `values`, whose `len` runs along M or N.
    template <class Element> DEVICE GlobalMatrix<Element> of(const auto& operand) const {
        const Strided& values = operand.values;
        u64 skipped = u64(start) * (operand.is_packed ? operand.len : 1);
        u64 row_bytes = operand.is_packed ? room * values.col_bytes : values.row_bytes;
        return {values.address + skipped * values.col_bytes, row_bytes, values.col_bytes, operand.len, len};
    }
};

// The K of one scale, and what each group's first scale is a multiple of.
struct ScaleBlocks { u32 k = 128, per_entry = 1; };

// Whatever device memory holds, the spans lie inside the operands and their scales, and do not overlap.
// `ops/gemm/cpu/k_grouped.rs` follows the same rules. One whole warp calls this.
DEVICE void for_each_span(const KGroupsView& groups, ScaleBlocks block, auto visit) {
    enum Form : u32 { SIZES, ENDS, OFFSETS };
    auto entry = [&](u32 index) {
        return u32(larger(*global_pointer<i32>(groups.entries + index * groups.entry_bytes), 0));
    };
    bool has_start = groups.form == OFFSETS;
    u32 reached = has_start ? smaller(entry(0), groups.k) : 0, start = reached, first_block = 0, mine = 0;
    NO_UNROLL for (u32 group = 0; group < groups.count; ++group) {
        if (group % WARP_SIZE == 0) mine = entry(smaller(group + lane_index(), groups.count - 1) + has_start);
        reached = clamp(from_lane(mine, group % WARP_SIZE) + (groups.form == SIZES ? start : 0), reached, groups.k);
        u32 next_start = smaller(round_up(reached, groups.alignment), groups.k);
        u32 len = larger(reached, start) - start;
        u32 blocks = smaller(ceil_div(len, block.k), groups.scale_blocks - first_block);
        visit(group, Span{start, smaller(len, blocks * block.k), next_start - start, first_block});
        start = next_start;
        first_block += round_up(blocks, block.per_entry);
    }
}
