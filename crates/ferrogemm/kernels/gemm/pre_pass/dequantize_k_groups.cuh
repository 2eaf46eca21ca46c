// From a K-grouped FP8 operand and its scales to BF16. Every warp walks all groups, and takes its
// share of their tiles. A group's padding, and what its scales do not reach, become zeros.
#pragma once
#include "common/scale_view.cuh"
#include "ptx/dependent_launch.cuh"
#include "gemm/schedule/k_spans.cuh"

// BF16 would round the products of any scale but a power of two.
DEVICE f32 exact_scale(e8m0 scale) { return to_f32(scale); }
DEVICE f32 exact_scale(f32 scale) {
    const u32 bits = __float_as_uint(scale);
    return __uint_as_float((bits & 0x007fffff) != 0 && (bits & 0x7f800000) != 0 ? 0x7fc00000 : bits);
}

// One thread's part of a tile: CHUNK rows by DEPTH of K, which lie inside one block of scales.
template <class Config> struct GroupPatch {
    using Values = typename Config::Values;
    static constexpr u32 CHUNK = Config::CHUNK, ACROSS = Config::TILE_ROWS / CHUNK,
                         DEPTH = Config::TILE_K / (WARP_SIZE / ACROSS);

    u32 row, k;
    GlobalMatrix<Byte> source;
    // Its rows run along K, and are padded to whole chunks.
    GlobalMatrix<bf16, true> target;
    f32 scales[CHUNK];

    DEVICE GroupPatch(const Parameters& parameters, Span span, u32 tile_row, u32 tile_k)
        : row(tile_row + lane_index() % ACROSS * CHUNK), k(tile_k + lane_index() / ACROSS * DEPTH),
          source(span.of<Byte>(parameters)),
          target{byte_address(parameters.out, 0, 0, span.start), parameters.out.col_bytes, sizeof(bf16), span.room,
                 round_up(parameters.len, CHUNK)} {
        const u64 offset = scale_offset(parameters.scales, span.first_block + (k >> parameters.scales.k_shift));
        UNROLL for (u32 down = 0; down < CHUNK; ++down) {
            const u64 address = row_of_scales(parameters.scales, 0, row + down) + offset;
            scales[down] =
                source.contains(row + down, k) ? exact_scale(*global_pointer<typename Config::Scale>(address)) : 0.0f;
        }
    }

    DEVICE void dequantize() const {
        if constexpr (Config::COLUMN_VECTORS) {
            const GlobalMatrix<Byte, true> columns{source.address, source.col_bytes, 1, source.cols, source.rows};
            Chunk<Byte, CHUNK> codes[DEPTH];
            UNROLL for (u32 step = 0; step < DEPTH; ++step)
                codes[step] = columns.template load<CHUNK>(k + step, row);
            UNROLL for (u32 step = 0; step < DEPTH; ++step)
                store(step, [&](u32 down) { return value_of<Values>(codes[step].words, down); });
        } else if (source.col_bytes == 1 && (source.address | source.row_bytes) % DEPTH == 0
                   && k + DEPTH <= source.cols) {
            const GlobalMatrix<Byte, true> rows{source.address, source.row_bytes, 1, source.rows, source.cols};
            Chunk<Byte, DEPTH> codes[CHUNK];
            UNROLL for (u32 down = 0; down < CHUNK; ++down)
                codes[down] = rows.template load<DEPTH>(row + down, k);
            UNROLL for (u32 step = 0; step < DEPTH; ++step)
                store(step, [&](u32 down) { return value_of<Values>(codes[down].words, step); });
        } else {
            NO_UNROLL for (u32 step = 0; step < DEPTH; ++step) {
                const Chunk<Byte, CHUNK> codes = source.transposed().template load<CHUNK>(k + step, row);
                store(step, [&](u32 down) { return value_of<Values>(codes.words, down); });
            }
        }
    }

private:
    DEVICE void store(u32 step, auto value) const {
        target.store(k + step, row, Chunk<bf16, CHUNK>::rounded([&](u32 down) { return value(down) * scales[down]; }));
    }
};

template <class Config> DEVICE void dequantize_k_groups(const Parameters& parameters) {
    const u32 warps = gridDim.x * (blockDim.x / WARP_SIZE), across = ceil_div(parameters.len, Config::TILE_ROWS);
    // Counts from the first tile of the group in hand.
    u64 my_tile = blockIdx.x * (blockDim.x / WARP_SIZE) + warp_index();
    wait_for_previous_kernel();
    allow_next_kernel();
    for_each_span(
        parameters.groups, {1u << parameters.scales.k_shift, parameters.scales_per_entry}, [&](u32, Span span) {
            const u64 tiles = u64(across) * ceil_div(span.room, Config::TILE_K);
            NO_UNROLL for (; my_tile < tiles; my_tile += warps) {
                const u32 band = my_tile / across;
                GroupPatch<Config>(parameters, span, (u32(my_tile) - band * across) * Config::TILE_ROWS,
                                   band * Config::TILE_K)
                    .dequantize();
            }
            my_tile -= tiles;
        });
}
