// The epilogue that stages a tile in swizzled shared memory and stores it by TMA.
#pragma once
#include "gemm/epilogue/terms.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"

// Every warp stages and stores its own 16 rows, so no warp waits for another and one
// warpgroup's stores overlap the other's products. A chunk is one box of the output's tensor
// map; a round is as many chunks as share one fence.
template <class Config> struct StagedStore {
    using Output = typename Config::Output;
    static constexpr u32 ROW_BYTES = Config::chunk_row_bytes, CHUNK_BYTES = WARP_ROWS * ROW_BYTES;
    static constexpr u32 CHUNK_COLS = ROW_BYTES / sizeof(Output);
    static constexpr u32 CHUNKS_PER_SLAB = Config::tile_cols / CHUNK_COLS, CHUNKS = Config::row_steps * CHUNKS_PER_SLAB;
    static constexpr u32 CAPACITY = Config::epilogue_bytes_per_warp / CHUNK_BYTES;
    // When a tile does not fit, one half of the memory is filled while the other drains.
    static constexpr u32 BUFFERS = CAPACITY >= CHUNKS ? 1 : 2, ROUND = smaller(CHUNKS, CAPACITY / BUFFERS);
    static_assert(ROUND > 0 && Config::tile_cols % CHUNK_COLS == 0);

    u32 memory;

    DEVICE StagedStore(u32 memory, Barrier) : memory(memory) {}

    DEVICE void store(const Parameters& parameters, const Tile& tile, Fragment<Config>& total) {
        if (tile.cols == 0) return;
        if (parameters.alpha != 1.0f) {
            UNROLL for (auto& slab : total.values) {
                UNROLL for (f32& value : slab)
                    value = __fmul_rn(value, parameters.alpha);
            }
        }

        u32 lane_offset =
            swizzled<ROW_BYTES>(sizeof(Output) == 4 ? lane_row() * ROW_BYTES + lane_col() * 4
                                                    : lane_index() % 16 * ROW_BYTES + lane_index() / 16 * 16);
        // Hoisted out of the loop over tiles, the addresses would take registers from the mainloop.
        asm volatile("" : "+r"(lane_offset));

        UNROLL for (u32 first = 0; first < CHUNKS; first += ROUND) {
            if (i32(total.warp_row(first / CHUNKS_PER_SLAB)) >= tile.rows) break;
            u32 round = memory + first / ROUND % BUFFERS * ROUND * CHUNK_BYTES, count = smaller(ROUND, CHUNKS - first);
            if (first == 0) wait_until_stores_have_read<0>();
            else wait_until_stores_have_read<BUFFERS - 1>();
            __syncwarp();
            UNROLL for (u32 i = 0; i < ROUND; ++i)
                if (i < count) stage(parameters, tile, total, first + i, round + i * CHUNK_BYTES, lane_offset);
            fence_async_proxy();
            __syncwarp();
            if (elect_one()) {
                UNROLL for (u32 i = 0; i < ROUND; ++i)
                    if (i < count) send(parameters, tile, total, first + i, round + i * CHUNK_BYTES);
            }
            commit_stores();
            if constexpr (Config::template Schedule<Config>::HAS_RAGGED_ROWS) {
                NO_UNROLL for (u32 i = 0; i < count; ++i)
                    copy_ragged(parameters, tile, total, first + i, round + i * CHUNK_BYTES);
            }
        }
    }

    // Shared memory must outlive the copies that read it.
    DEVICE void finish() { wait_until_stores_have_read<0>(); }

    static DEVICE void stage(const Parameters& parameters, const Tile& tile, const Fragment<Config>& total, u32 chunk,
                             u32 address, u32 lane_offset) {
        u32 slab = chunk / CHUNKS_PER_SLAB, first_value = chunk % CHUNKS_PER_SLAB * CHUNK_COLS / 2;
        f32 values[CHUNK_COLS / 2];
        UNROLL for (u32 i = 0; i < CHUNK_COLS / 2; ++i) {
            values[i] = total.values[slab][first_value + i];
            u32 row = total.warp_row(slab) + lane_row() + value_row(i), col = lane_col() + value_col(first_value + i);
            if (HAS_TERMS<Config> && is_live(tile, row, col))
                values[i] = add_terms<Config>(parameters, tile, row, col, values[i]);
        }
        if constexpr (sizeof(Output) == 4) {
            UNROLL for (u32 i = 0; i < CHUNK_COLS / 2; i += 2)
                store_shared(address + (lane_offset ^ value_col(i) * 4) + value_row(i) * ROW_BYTES, values[i],
                             values[i + 1]);
        } else {
            UNROLL for (u32 i = 0; i < CHUNK_COLS / 2; i += 8) {
                u32 words[4];
                UNROLL for (u32 j = 0; j < 4; ++j)
                    words[j] = pack_pair<Output>(values[i + 2 * j], values[i + 2 * j + 1]);
                store_matrices(address + (lane_offset ^ value_col(i) * 2), words);
            }
        }
    }

    static DEVICE void send(const Parameters& parameters, const Tile& tile, const Fragment<Config>& total, u32 chunk,
                            u32 address) {
        i32 row = total.warp_row(chunk / CHUNKS_PER_SLAB), col = chunk % CHUNKS_PER_SLAB * CHUNK_COLS;
        if (Config::template Schedule<Config>::HAS_RAGGED_ROWS && row + i32(WARP_ROWS) > tile.rows) return;
        Corner at{tile.col + col, tile.row + row, tile.out_batch};
        if constexpr (Config::adds_to_output) tma_reduce_add(&parameters.out_map, at, address);
        else tma_store(&parameters.out_map, at, address);
    }

    // TMA would write on past the end of a group, so the lanes store such a chunk.
    static DEVICE void copy_ragged(const Parameters& parameters, const Tile& tile, const Fragment<Config>& total,
                                   u32 chunk, u32 address) {
        static_assert(!Config::adds_to_output);
        i32 row = total.warp_row(chunk / CHUNKS_PER_SLAB), rows = tile.rows - row;
        if (rows >= i32(WARP_ROWS)) return;
        NO_UNROLL for (i32 offset = lane_index() * 16; offset < rows * i32(ROW_BYTES); offset += WARP_SIZE * 16) {
            i32 col = chunk % CHUNKS_PER_SLAB * CHUNK_COLS + offset % ROW_BYTES / sizeof(Output);
            if (col < tile.cols)
                element<int4>(parameters.out, tile.out_batch, tile.row + row + offset / ROW_BYTES, tile.col + col) =
                    load_shared_i32x4(address + swizzled<ROW_BYTES>(offset));
        }
    }
};
