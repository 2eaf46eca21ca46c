// The epilogue of swapped tiles with many columns, whose rows are neighbours in memory. A warp turns 16 columns at a
// time in shared memory, and each lane stores eight rows of one.
#pragma once
#include "gemm/epilogue/terms.cuh"
#include "ptx/shared.cuh"

template <class Config> struct TransposedStore {
    using Output = typename Config::Output;
    static constexpr u32 PIECE_COLS = 16, PIECE_VALUES = PIECE_COLS / 2, COL_BYTES = WARP_ROWS * sizeof(Output);
    static_assert(sizeof(Output) == 2 && Config::epilogue_bytes_per_warp == PIECE_COLS * COL_BYTES);

    u32 memory;

    DEVICE TransposedStore(u32 memory, Barrier) : memory(memory) {}

    DEVICE void store(const Parameters& parameters, const Tile& tile, Fragment<Config>& total) {
        u32 lane = lane_index();
        // Hoisted out of the loop over tiles, the addresses would take registers from the mainloop.
        asm volatile("" : "+r"(lane));
        const u32 turned = memory + (lane / 16 * 8 + lane % 8) * COL_BYTES + lane / 8 % 2 * sizeof(int4);
        UNROLL for (u32 slab = 0; slab < Config::row_steps; ++slab) {
            UNROLL for (u32 first = 0; first < total.VALUES; first += PIECE_VALUES) {
                if (!is_live(tile, total.warp_row(slab), value_col(first))) break;
                u32 words[4];
                UNROLL for (u32 i = 0; i < PIECE_VALUES; i += 2) {
                    auto finished = [&](u32 value) {
                        const u32 row = total.warp_row(slab) + lane_row() + value_row(value),
                                  col = lane_col() + value_col(value);
                        const f32 product = __fmul_rn(total.values[slab][value], parameters.alpha);
                        return HAS_TERMS<Config> && is_live(tile, row, col)
                                   ? add_terms<Config>(parameters, tile, row, col, product)
                                   : product;
                    };
                    words[i / 2] = pack_pair<Output>(finished(first + i), finished(first + i + 1));
                }
                __syncwarp();
                store_matrices_transposed(turned, words);
                __syncwarp();
                const int4 rows = load_shared_i32x4(memory + lane * sizeof(int4));
                const u32 row = total.warp_row(slab) + lane % 2 * 8, col = value_col(first) + lane / 2;
                if (is_live(tile, row, col))
                    element<int4>(parameters.out, tile.out_batch, tile.row + row, tile.col + col) = rows;
            }
        }
        __syncwarp();
    }

    DEVICE void finish() {}
};
