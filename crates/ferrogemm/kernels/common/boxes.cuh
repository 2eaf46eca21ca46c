// What TMA does on later cards, by `cp.async`: copies lines of a matrix into swizzled shared memory, with
// zeros outside it. The struct `PlainMap` is generated from Rust.
#pragma once
#include "common/ragged_copy.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

DEVICE const PlainMap& as_plain(const TensorMap& map) { return reinterpret_cast<const PlainMap&>(map); }

// One thread's part in the copies of `THREADS` threads. Eight neighbours take a line, so one pass
// of all threads copies `PASS_LINES` lines. Lines past the end can be left as they are, which
// takes fewer instructions.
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

    // These concern one pass of the box at `address`, which lies `across` boxes to the right.
    DEVICE u32 to(u32 address, u32 pass) const {
        u32 line = pass * PASS_LINES;
        return address + (offset ^ line % 8 * 16) + line * LINE_BYTES;
    }

    DEVICE u64 from(u32 pass, u32 across = 0) const {
        return source + pass * PASS_LINES * row_bytes + across * LINE_BYTES;
    }

    DEVICE u32 live_bytes(u32 across = 0) const {
        return clamp<i32>(cols_left - i32(across * LINE), 0, VECTOR) * sizeof(Element);
    }

    // A vector that its line does not fill still ends before the next line does, so only the last line's is unsafe.
    DEVICE bool can_copy(u32 pass, u32 across = 0) const {
        i32 cols = cols_left - i32(across * LINE);
        return i32(pass * PASS_LINES) < (cols >= i32(VECTOR) ? lines_left : cols > 0 ? lines_left - 1 : 0);
    }

    // Leaves a gap where the vector might not lie inside the matrix.
    DEVICE void copy(u32 address, u32 pass, u32 across = 0) const {
        copy_vector_async_if(can_copy(pass, across), to(address, pass), from(pass, across), live_bytes(across));
    }

    DEVICE bool is_live(u32 pass) const { return i32(pass * PASS_LINES) < lines_left; }
    DEVICE bool has_whole_vectors() const { return cols_left >= i32(VECTOR); }

    // Takes far fewer instructions than `copy`, but brings along whatever follows the end of the line.
    DEVICE void copy_whole_if(bool condition, u32 address, u32 pass, u32 across = 0) const {
        copy_whole_vector_async_if(condition, to(address, pass), from(pass, across));
    }

    // What `copy` leaves, by ordinary stores.
    DEVICE void fill_gap(u32 address, u32 pass, u32 across = 0) const {
        if (can_copy(pass, across) || !(is_live(pass) || ZEROES_DEAD_LINES)) return;
        if (is_live(pass) && live_bytes(across) > 0)
            copy_through_registers<16>(to(address, pass), from(pass, across), live_bytes(across));
        else store_shared(to(address, pass), 0, 0, 0, 0);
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

// One warp copies a whole box, for `arrive_after_copies` to signal. `address` must be that of a line that is a
// multiple of eight. With `MAY_BE_RAGGED`, lines may end inside a vector.
template <class Element, u32 LINES, bool MAY_BE_RAGGED = false>
DEVICE void copy_box(u32 address, const TensorMap& map, Corner at) {
    using Copier = BoxCopier<Element, WARP_SIZE, true>;
    Copier copier(as_plain(map), at);
    static_assert(LINES % 8 == 0);
    if (MAY_BE_RAGGED && copier.live_bytes() % 16 != 0) {
        NO_UNROLL for (u32 pass = 0; pass < LINES / Copier::PASS_LINES; ++pass) {
            copier.copy(address, pass);
            copier.fill_gap(address, pass);
        }
        // The arrival by itself releases only copies.
        __threadfence_block();
        return;
    }
    if (copier.cols_left <= 0) copier.lines_left = 0;
    _Pragma("unroll 4") for (u32 line = 0; line < LINES; line += 8, copier.move_down(8)) {
        UNROLL for (u32 pass = 0; pass < 2; ++pass)
            copy_vector_or_zeros_async(copier.is_live(pass), copier.to(address + line * LINE_BYTES, pass),
                                       copier.from(pass), as_plain(map).address);
    }
}
