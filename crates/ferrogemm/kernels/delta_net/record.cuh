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
#include "ptx/global_flag.cuh"

constexpr u32 CHUNK = 64, CHUNK_PIECES = CHUNK / PIECE;
// A chunk's rows lie in shared memory as swizzled panels of 64 columns.
constexpr u32 PANEL_COLS = 64, PANEL_BYTES = CHUNK * LINE_BYTES;
constexpr u32 GROUP_THREADS = WARPGROUP_WARPS * WARP_SIZE, VECTOR_BYTES = 16;
constexpr u32 TILE = 8, CHUNK_TILES = CHUNK / TILE;

// Adds the product of two pieces of 16 by 16 to eight sums.
template <class Element> DEVICE void multiply_piece(f32* sums, const u32 (&a)[4], const u32 (&b)[4]) {
    warp_mma<Element>(sums, a, b[0], b[1]);
    warp_mma<Element>(sums + 4, a, b[2], b[3]);
}

enum class Matrix { Writing, Reading };

// The matrices lie in bands of 16 columns. For each 8 rows, a band has two tiles of 8 by 8 from either matrix.
// In global memory it starts at its diagonal. In shared memory it is whole, with zeros above that.
struct Bands {
    static constexpr u32 TILE_BYTES = TILE * TILE * 2, ROW_BYTES = 4 * TILE_BYTES;
    static constexpr u32 BAND_BYTES = CHUNK_TILES * ROW_BYTES, BYTES = CHUNK_PIECES * BAND_BYTES;

    // Both count tiles.
    static DEVICE constexpr u32 within(Matrix matrix, u32 row, u32 col) {
        return row * ROW_BYTES + (u32(matrix) * 2 + col % 2) * TILE_BYTES;
    }

    static DEVICE constexpr u32 zero_bytes(u32 band) { return 2 * band * ROW_BYTES; }
    // Where the band would start in global memory if it were whole.
    static DEVICE constexpr u32 packed(u32 band) { return band * (CHUNK_TILES - 1 - band) * ROW_BYTES; }
};

struct Factors {
    static constexpr u32 OF_KEYS = 0, OF_QUERIES = CHUNK * sizeof(f32), DECAY = 2 * OF_QUERIES;
    static constexpr u32 BYTES = DECAY + VECTOR_BYTES;

    // A lane's four factors for a piece of 16 accumulator columns are one vector.
    static DEVICE u32 offset(u32 token) {
        return (token / PIECE * PIECE + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2) * sizeof(f32);
    }
};

struct Record {
    static constexpr u32 FACTORS = Bands::packed(CHUNK_PIECES - 1) + Bands::BAND_BYTES,
                         BYTES = FACTORS + Factors::BYTES;
    static_assert(BYTES + 2 * GlobalFlag::BYTES <= Chunked::RECORD_STRIDE);
    u64 address;

    DEVICE Record(const Parameters& parameters, u32 record, u32 head)
        : address(parameters.chunking.records
                  + (u64(record) * parameters.work.value_heads + head) * Chunked::RECORD_STRIDE) {}

    // Tells one of the head's blocks that the record is ready, where both passes run at once.
    DEVICE GlobalFlag flag(u32 part) const { return {address + BYTES + part * GlobalFlag::BYTES}; }
};

// `COLS` columns of a chunk, which `THREADS` threads move in vectors. `first` counts the tokens of all sequences.
template <u32 COLS, u32 THREADS> struct ChunkRows {
    static constexpr u32 ROW_VECTORS = COLS * 2 / VECTOR_BYTES, PASS_ROWS = THREADS / ROW_VECTORS;
    u64 address, row_bytes;
    u32 rows;

    DEVICE ChunkRows(const TokenView& view, u32 head, u32 first, u32 rows, u32 first_col = 0)
        : address(byte_address(view.heads, head, first, first_col)), row_bytes(view.heads.row_bytes), rows(rows) {}

    // Rows past the end become zeros.
    DEVICE void load_async(u32 panels) const {
        each_vector(panels, [&](bool is_live, u32 shared, u64 global) {
            copy_vector_or_zeros_async(is_live, shared, global, address);
        });
    }

    DEVICE void store(u32 panels) const {
        each_vector(panels, [](bool is_live, u32 shared, u64 global) {
            if (is_live) *global_pointer<int4>(global) = load_shared_i32x4(shared);
        });
    }

private:
    DEVICE void each_vector(u32 panels, auto visit) const {
        constexpr u32 BATCH_ROWS = smaller(CHUNK, (THREADS == WARP_SIZE ? 4 : 8) * PASS_ROWS);
        const u32 own_row = threadIdx.x % THREADS / ROW_VECTORS, byte = threadIdx.x % ROW_VECTORS * VECTOR_BYTES;
        u64 global = address + own_row * row_bytes + byte;
        NO_UNROLL for (u32 batch = 0; batch < CHUNK; batch += BATCH_ROWS) {
            const u32 lines = panels + byte / LINE_BYTES * PANEL_BYTES + batch * LINE_BYTES;
            UNROLL for (u32 row = 0; row < BATCH_ROWS; row += PASS_ROWS, global += PASS_ROWS * row_bytes) {
                const u32 within = swizzled<LINE_BYTES>((own_row + row % 8) * LINE_BYTES + byte % LINE_BYTES);
                visit(batch + own_row + row < rows, lines + within + row / 8 * 8 * LINE_BYTES, global);
            }
        }
    }
};
