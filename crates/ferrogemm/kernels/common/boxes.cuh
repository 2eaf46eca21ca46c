// What TMA does on later cards, by `cp.async`: copies lines of a matrix into swizzled shared memory, with
// zeros outside it. The struct `PlainMap` is generated from Rust.
#pragma once
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

DEVICE const PlainMap& as_plain(const TensorMap& map) { return reinterpret_cast<const PlainMap&>(map); }

// One thread's part in the copies of `THREADS` threads. Eight neighbours take a line, so one pass
// of all threads copies `PASS_LINES` lines. Lines past the end can be left as they are, which
// takes far fewer instructions.
template <class Element, u32 THREADS, bool ZEROES_DEAD_LINES> struct BoxCopier {
    static constexpr u32 VECTOR = 16 / sizeof(Element), LINE = LINE_BYTES / sizeof(Element);
    static constexpr u32 PASS_LINES = THREADS * VECTOR / LINE;

    u64 source, row_bytes;
    // How far the matrix reaches from this thread's first vector.
    i32 lines_left, cols_left;
    u32 offset;

    DEVICE BoxCopier(const PlainMap& map, Corner at) : row_bytes(map.row_bytes) {
        u32 thread = threadIdx.x % THREADS, line = at.y + thread / (LINE / VECTOR), col = at.x + thread * VECTOR % LINE;
        source = map.address + u32(at.z) * map.batch_bytes + line * row_bytes + u64(col) * sizeof(Element);
        lines_left = map.rows - line;
        cols_left = map.cols - col;
        offset = swizzled<LINE_BYTES>(thread * 16);
    }

    // One pass of the box at `address`, which lies `across` boxes to the right.
    DEVICE void copy(u32 address, u32 pass, u32 across = 0) const {
        u32 line = pass * PASS_LINES;
        bool is_live = i32(line) < lines_left;
        u32 bytes = clamp<i32>(cols_left - i32(across * LINE), 0, VECTOR) * sizeof(Element);
        u32 to = address + (offset ^ line % 8 * 16) + line * LINE_BYTES;
        u64 from = source + line * row_bytes + across * LINE_BYTES;
        if constexpr (ZEROES_DEAD_LINES) copy_vector_async(to, from, is_live ? bytes : 0);
        else copy_vector_async_if(is_live, to, from, bytes);
    }

    DEVICE void move_right() {
        source += LINE_BYTES;
        cols_left -= LINE;
    }

    DEVICE void move_down(u32 lines) {
        source += lines * row_bytes;
        lines_left -= lines;
    }
};

// One warp copies a whole box. `address` must be that of a line that is a multiple of eight.
template <class Element, u32 LINES> DEVICE void copy_box(u32 address, const TensorMap& map, Corner at) {
    BoxCopier<Element, WARP_SIZE, true> copier(as_plain(map), at);
    static_assert(LINES % 8 == 0);
    _Pragma("unroll 4") for (u32 line = 0; line < LINES; line += 8, copier.move_down(8)) {
        UNROLL for (u32 pass = 0; pass < 2; ++pass)
            copier.copy(address + line * LINE_BYTES, pass);
    }
}
