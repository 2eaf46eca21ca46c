// A thin TF32 product of BF16 rows, with each row's sum of squares. Reading `a` sets its speed: a producer
// warp streams it to shared memory, and consumers convert it in registers, where the squares come cheaply.
#pragma once
#include "common/strided.cuh"
#include "common/fragment.cuh"
#include "ptx/convert.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/shared.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "common/boxes.cuh"
#include "common/mma_fragments.cuh"
#include "common/ring.cuh"

template <class Config> struct Prenorm {
    static constexpr u32 CONSUMER_WARPS = Config::tile_rows / WARP_ROWS, B_LOADERS = 4;
    // A stage holds one line of each row of `a`, and the same K of `b`, which takes two lines.
    static constexpr u32 B_LINES = 2, B_LINE_ELEMENTS = LINE_BYTES / sizeof(f32);
    static constexpr u32 A_BYTES = Config::tile_rows * LINE_BYTES;
    static constexpr u32 STAGE_BYTES = A_BYTES + B_LINES * Config::tile_cols * LINE_BYTES;
    using Stages = Ring<Config::stages>;
    static_assert(Config::k_step * sizeof(bf16) == LINE_BYTES
                  && Config::threads == (CONSUMER_WARPS + B_LOADERS + 1) * WARP_SIZE);
    static_assert(Config::stages * STAGE_BYTES + Stages::BYTES == Config::shared_bytes);
    // Each slot then has one loader, which sees every phase of its barrier.
    static_assert(Config::stages % B_LOADERS == 0);

    struct Steps {
        u32 first, end;

        // One of `parts` even shares, the longer ones first.
        DEVICE Steps share(u32 part, u32 parts) const {
            u32 each = (end - first) / parts, longer = (end - first) % parts;
            u32 start = first + part * each + smaller(part, longer);
            return {start, start + each + (part < longer)};
        }
    };

    struct Work {
        u32 row, col, piece;
        Steps steps;

        DEVICE Work(const Parameters& parameters, u32 tile) {
            u32 all_pieces = parameters.splits * parameters.pieces, band = tile / parameters.col_tiles;
            row = band / all_pieces * Config::tile_rows;
            col = tile % parameters.col_tiles * Config::tile_cols;
            piece = band % all_pieces;
            steps = Steps{0, ceil_div(parameters.depth, Config::k_step)}
                        .share(piece / parameters.pieces, parameters.splits)
                        .share(piece % parameters.pieces, parameters.pieces);
        }
    };

    static DEVICE u32 a_address(const Stages& stages) {
        return stages.barriers - (Config::stages - stages.slot) * STAGE_BYTES;
    }

    static DEVICE void load_a(const Parameters& parameters, const Work& work, Stages& stages) {
        [[maybe_unused]] u64 policy = l2_policy(parameters.col_tiles == 1);
        NO_UNROLL for (u32 step = work.steps.first; step < work.steps.end; ++step, stages.advance()) {
            stages.wait_until_empty();
            if constexpr (Config::is_portable) {
                copy_box<bf16, Config::tile_rows, true>(
                    a_address(stages), parameters.a_map, {i32(step * Config::k_step), i32(work.row), 0});
                stages.full_barrier().arrive_after_copies();
            } else if (elect_one()) {
                // TMA must not overtake the consumers' `ldmatrix` of the rows that were here.
                fence_async_proxy();
                stages.full_barrier().arrive_expecting(parameters.a_box_bytes);
                Corner at = {i32(step * Config::k_step), i32(work.row), 0};
                tma_load(a_address(stages), &parameters.a_map, at, stages.full_barrier(), policy);
            }
            __syncwarp();
        }
    }

    // Through registers, because the tensor cores would truncate what should be rounded.
    static DEVICE void load_b(const Parameters& parameters, const Work& work, Stages& stages, u32 loader) {
        // The instruction wants K and K + 4 from a thread that holds two neighbours of `a`, so of
        // each eight, the even values of `b` go first.
        u32 lane = lane_index(), lane_k = lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2;
        NO_UNROLL for (u32 step = work.steps.first; step < work.steps.end; ++step, stages.advance()) {
            if (stages.slot % B_LOADERS != loader) continue;
            f32 values[B_LINES][Config::tile_cols];
            UNROLL for (u32 line = 0; line < B_LINES; ++line) {
                u32 k = step * Config::k_step + line * B_LINE_ELEMENTS + lane_k;
                i32 live_cols = k < parameters.depth ? parameters.cols - work.col : 0;
                u64 address = byte_address(parameters.b, 0, work.col, k);
                UNROLL for (u32 col = 0; col < Config::tile_cols; ++col, address += parameters.b.row_bytes)
                    values[line][col] = i32(col) < live_cols ? *global_pointer<f32>(address) : 0.0f;
            }
            stages.wait_until_empty();
            UNROLL for (u32 row = 0; row < B_LINES * Config::tile_cols; ++row)
                store_shared(a_address(stages) + A_BYTES + row * LINE_BYTES + (lane * 4 ^ row % 8 * 16),
                             round_to_tf32(values[row / Config::tile_cols][row % Config::tile_cols]));
            if constexpr (!Config::is_portable) fence_async_proxy();
            __syncwarp();
            if (lane == 0) stages.full_barrier().arrive();
        }
    }

    static DEVICE void multiply(const Parameters& parameters, const Work& work, Stages& stages, u32 warp) {
        u32 a_offset =
            swizzled<LINE_BYTES>((warp * WARP_ROWS + lane_index() % 16) * LINE_BYTES + lane_index() / 16 * 16);
        f32 sums[Config::tile_cols / 2] = {}, squares[4] = {};
        NO_UNROLL for (u32 step = work.steps.first; step < work.steps.end; ++step, stages.advance()) {
            stages.wait_until_full();
            u32 pairs[MMAS_PER_LINE][4], a[B_LINES * MMAS_PER_LINE][4];
            UNROLL for (u32 part = 0; part < MMAS_PER_LINE; ++part)
                load_matrices(pairs[part], a_address(stages) + (a_offset ^ part * MMA_K_BYTES));
            UNROLL for (u32 mma = 0; mma < B_LINES * MMAS_PER_LINE; ++mma) {
                UNROLL for (u32 i = 0; i < 4; ++i) {
                    u32 pair = pairs[mma / 2][mma % 2 * 2 + i % 2];
                    a[mma][i] = i < 2 ? pair << 16 : pair & 0xffff0000;
                    asm volatile("" : "+r"(a[mma][i]));
                    squares[i] = __fmaf_rn(__uint_as_float(a[mma][i]), __uint_as_float(a[mma][i]), squares[i]);
                }
            }
            if constexpr (Config::is_portable) {
                UNROLL for (u32 mma = 0; mma < B_LINES * MMAS_PER_LINE; ++mma) {
                    u32 b = a_address(stages) + A_BYTES + mma / MMAS_PER_LINE * Config::tile_cols * LINE_BYTES;
                    multiply_by_shared<f32, Config::tile_cols>(sums, a[mma], b, mma % MMAS_PER_LINE);
                }
            } else {
                MmaOperand<true> b(a_address(stages) + A_BYTES);
                pin(squares);
                pin(sums);
                wgmma_fence();
                UNROLL for (u32 mma = 0; mma < B_LINES * MMAS_PER_LINE; ++mma)
                    Config::mma(sums, a[mma],
                                b.descriptor(mma / MMAS_PER_LINE * Config::tile_cols, mma % MMAS_PER_LINE), true);
                wgmma_commit();
                wgmma_wait<0>();
                pin(sums);
            }
            stages.release();
        }

        u32 first_row = work.row + warp * WARP_ROWS + lane_row();
        UNROLL for (u32 i = 0; i < Config::tile_cols / 2; ++i) {
            u32 row = first_row + value_row(i), col = work.col + lane_col() + value_col(i);
            if (row < parameters.rows && col < parameters.cols)
                element<f32>(parameters.out, work.piece, row, col) = sums[i];
        }
        UNROLL for (u32 half = 0; half < 2; ++half) {
            f32 total = squares[half] + squares[half + 2];
            UNROLL for (u32 distance = 1; distance < 4; distance *= 2)
                total += __shfl_xor_sync(ALL_LANES, total, distance);
            u32 row = first_row + half * 8;
            if (row < parameters.rows && work.col + lane_col() == 0)
                element<f32>(parameters.squares, 0, work.piece, row) = total;
        }
    }

    static DEVICE void run(const Parameters& parameters) {
        Stages stages{dynamic_shared_base() + Config::stages * STAGE_BYTES};
        u32 warp = warp_index();
        if (warp == 0 && elect_one()) {
            stages.init(1 + (Config::is_portable ? WARP_SIZE : 1), CONSUMER_WARPS);
            publish_barriers();
        }
        __syncthreads();
        wait_for_previous_kernel();
        allow_next_kernel();
        NO_UNROLL for (u32 tile = blockIdx.x; tile < parameters.tiles; tile += gridDim.x) {
            Work work(parameters, tile);
            if (warp < CONSUMER_WARPS) multiply(parameters, work, stages, warp);
            else if (warp < CONSUMER_WARPS + B_LOADERS) load_b(parameters, work, stages, warp - CONSUMER_WARPS);
            else load_a(parameters, work, stages);
        }
        if constexpr (Config::is_portable) wait_for_own_copies();
    }
};
