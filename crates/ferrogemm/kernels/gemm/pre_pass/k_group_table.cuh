// Writes the table that `gemm/schedule/k_groups.cuh` reads, and copies the groups that TMA cannot address.
// Every warp walks all groups, and takes its share of the entries and of the copying.
#pragma once
#include "common/transpose.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tensor_map.cuh"
#include "gemm/schedule/k_spans.cuh"

// One group of one operand: where it lies, and where the GEMM will read it.
template <class Element> struct GroupMatrix {
    static constexpr u32 VECTOR_BYTES = 16, CHUNK = VECTOR_BYTES / sizeof(Element);
    // A warp copies a tile of one line along K at a time.
    static constexpr u32 LINE_CHUNKS = 8, LINE = LINE_CHUNKS * CHUNK, TILE_ROWS = WARP_SIZE / LINE_CHUNKS * CHUNK;

    const GroupedOperand& operand;
    GlobalMatrix<Element> source;
    GlobalMatrix<Element, true> target;
    bool is_copied;

    DEVICE GroupMatrix(const GroupedOperand& operand, Span span, u32 lines_before) : operand(operand) {
        source = span.of<Element>(operand);
        is_copied =
            operand.copies != 0 && !(operand.may_stay && (source.address | source.row_bytes) % VECTOR_BYTES == 0);
        u64 copy = operand.copies + u64(lines_before) * operand.len * LINE * sizeof(Element);
        target = GlobalMatrix<Element, true>{
            copy, u64(round_up(span.len, LINE)) * sizeof(Element), sizeof(Element), operand.len, span.len};
    }

    template <bool PLAIN> DEVICE void write_map(TensorMap* map) const {
        if constexpr (!PLAIN) *map = operand.map;
        GlobalMatrix<Element> read = operand.is_k_major ? source : source.transposed();
        // A lone row is never stepped from, but still needs a legal stride.
        u64 row_bytes = is_copied || read.rows == 1 ? round_up<u64>(read.cols, LINE) * sizeof(Element) : read.row_bytes;
        u64 address = is_copied ? target.address : read.address;
        if constexpr (PLAIN) *reinterpret_cast<PlainMap*>(map) = {address, row_bytes, 0, read.rows, read.cols};
        else retarget_map(map, address, read.rows, read.cols, row_bytes);
    }

    DEVICE u64 tiles() const {
        return is_copied ? u64(ceil_div(source.rows, TILE_ROWS)) * ceil_div(source.cols, LINE) : 0;
    }

    DEVICE void copy_tile(u64 index) const {
        u32 down = ceil_div(source.rows, TILE_ROWS), line = index / down;
        u32 row = (u32(index) - line * down) * TILE_ROWS, col = line * LINE;
        if (operand.has_column_vectors) {
            GlobalMatrix<Element, true> columns{
                source.address, source.col_bytes, sizeof(Element), source.cols, source.rows};
            constexpr u32 ACROSS = WARP_SIZE / LINE_CHUNKS;
            transpose_square<CHUNK>(
                columns, target, col + lane_index() / ACROSS * CHUNK, row + lane_index() % ACROSS * CHUNK);
            return;
        }
        // Neighbouring lanes follow the source's shorter stride, so that their loads share sectors.
        bool downwards = source.row_bytes < source.col_bytes;
        NO_UNROLL for (u32 item = lane_index(); item < TILE_ROWS * LINE_CHUNKS; item += WARP_SIZE) {
            u32 at_row = row + (downwards ? item % TILE_ROWS : item / LINE_CHUNKS);
            u32 at_col = col + (downwards ? item / TILE_ROWS : item % LINE_CHUNKS) * CHUNK;
            target.store(at_row, at_col, source.template load<CHUNK>(at_row, at_col));
        }
    }
};

template <class Element, bool PLAIN> DEVICE void fill_k_group_table(const Parameters& parameters) {
    u32 warps = gridDim.x * (blockDim.x / WARP_SIZE), warp = blockIdx.x * (blockDim.x / WARP_SIZE) + warp_index();
    wait_for_previous_kernel();
    allow_next_kernel();

    u32 my_group = warp, lines_before = 0;
    // Counts from the first tile of the matrix in hand.
    u64 my_tile = warp;
    for_each_span(parameters.groups, ScaleBlocks{}, [&](u32 group, Span span) {
        KGroup& entry = global_pointer<KGroup>(parameters.table)[group];
        u32 lines = ceil_div(span.len, GroupMatrix<Element>::LINE);
        bool writes = group == my_group && lane_index() == 0;
        if (group == my_group) my_group += warps;
        if (writes) {
            entry.first_block = span.first_block;
            entry.k_stages = lines;
        }
        NO_UNROLL for (u32 side = 0; side < 2 && lines > 0; ++side) {
            GroupMatrix<Element> matrix(side == 0 ? parameters.a : parameters.b, span, lines_before);
            if (writes) {
                matrix.template write_map<PLAIN>(side == 0 ? &entry.a_map : &entry.b_map);
                if constexpr (!PLAIN) release_maps();
            }
            NO_UNROLL for (; my_tile < matrix.tiles(); my_tile += warps)
                matrix.copy_tile(my_tile);
            my_tile -= matrix.tiles();
        }
        lines_before += lines;
    });
}
