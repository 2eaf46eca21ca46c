// What `prepare` leaves for each chunk and value head. With the chunk's queries Q, keys K and values V, as stored, and
// the state S at its start:
//
//   R = V + diag(key factors) K S^T
//   out = diag(query factors) Q S^T + Reading R
//   next S = decay S + (Writing R)^T K
//
// Both matrices are lower triangular. The factors and matrices hold all gates, norms and the scale.
#pragma once
#include "common/mma_fragments.cuh"
#include "delta_net/work.cuh"

constexpr u32 CHUNK = 64, CHUNK_PIECES = CHUNK / PIECE;
// A chunk's rows lie in shared memory as swizzled panels of 64 columns.
constexpr u32 PANEL_COLS = 64, PANEL_BYTES = CHUNK * LINE_BYTES;
constexpr u32 GROUP_THREADS = WARPGROUP_WARPS * WARP_SIZE, VECTOR_BYTES = 16;

// Where a band of 16 columns lies, from its diagonal down: its first line, and its step of K within the lines.
struct Band { u32 line, k_step; };

// The two triangles interlock in 80 swizzled lines.
struct Writing {
    static DEVICE constexpr Band band(u32 piece) { return {PIECE + piece * PIECE, piece}; }
};
struct Reading {
    static DEVICE constexpr Band band(u32 piece) { return {0, CHUNK_PIECES - 1 - piece}; }
};

struct Record {
    static constexpr u32 KEY_FACTORS = (CHUNK + PIECE) * LINE_BYTES, QUERY_FACTORS = KEY_FACTORS + CHUNK * sizeof(f32);
    static constexpr u32 DECAY = QUERY_FACTORS + CHUNK * sizeof(f32), BYTES = DECAY + VECTOR_BYTES;
    static_assert(BYTES <= Scratch::RECORD_STRIDE);

    // A lane's four factors for a piece of 16 accumulator columns are one vector.
    static DEVICE u32 factor_offset(u32 token) {
        return (token / PIECE * PIECE + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2) * sizeof(f32);
    }

    static DEVICE u64 address(const Parameters& parameters, u32 record, u32 head) {
        return parameters.chunking.records
               + (u64(record) * parameters.work.value_heads + head) * Scratch::RECORD_STRIDE;
    }
};

// One warpgroup's view of `COLS` columns of a chunk, as vectors of 16 bytes. `first` counts the tokens of all sequences.
template <u32 COLS> struct ChunkRows {
    static constexpr u32 ROW_VECTORS = COLS * 2 / VECTOR_BYTES, PASS_ROWS = GROUP_THREADS / ROW_VECTORS;
    u64 address, row_bytes;
    u32 rows;

    DEVICE ChunkRows(const TokenView& view, u32 head, u32 first, u32 rows, u32 first_col = 0)
        : address(byte_address(view.heads, head, first, first_col)), row_bytes(view.heads.row_bytes), rows(rows) {}

    // Rows past the end become zeros.
    DEVICE void load_async(u32 panels) const {
        UNROLL for (u32 row = 0; row < CHUNK; row += PASS_ROWS)
            copy_vector_or_zeros_async(own_row() + row < rows, in_shared(panels, row), in_global(row), address);
    }

    DEVICE void store(u32 panels) const {
        UNROLL for (u32 row = 0; row < CHUNK; row += PASS_ROWS)
            if (own_row() + row < rows)
                *global_pointer<int4>(in_global(row)) = load_shared_i32x4(in_shared(panels, row));
    }

private:
    static DEVICE u32 own_row() { return threadIdx.x % GROUP_THREADS / ROW_VECTORS; }
    static DEVICE u32 own_byte() { return threadIdx.x % ROW_VECTORS * VECTOR_BYTES; }
    DEVICE u64 in_global(u32 row) const { return address + (own_row() + row) * row_bytes + own_byte(); }

    static DEVICE u32 in_shared(u32 panels, u32 row) {
        const u32 within = swizzled<LINE_BYTES>(own_row() * LINE_BYTES + own_byte() % LINE_BYTES);
        return panels + own_byte() / LINE_BYTES * PANEL_BYTES + within + row * LINE_BYTES;
    }
};
