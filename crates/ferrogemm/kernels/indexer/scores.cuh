// The consumers' way from products to logits. Keys lie along the MMA's rows and heads along its columns, so a
// thread sums a quarter of the heads by itself, and only its quad has to combine the rest.
#pragma once
#include "indexer/stages.cuh"
#include "ptx/convert.cuh"
#include "ptx/tma.cuh"
#include "common/mma_fragments.cuh"

// `max` runs at half rate, but in a pipe of its own, and measures faster than `x + |x|` beside the FMAs.
DEVICE f32 rectify(f32 product) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(product));
    return product;
}

// Keeps one of two sums, adds the partner's share of it, and hands over the other.
DEVICE f32 trade(f32 low, f32 high, u32 partner_bit) {
    bool keeps_high = lane_index() & partner_bit;
    return (keeps_high ? high : low) + __shfl_xor_sync(ALL_LANES, keeps_high ? low : high, partner_bit);
}

// One thread's part in scoring a warpgroup's rows against slabs of 64 keys.
template <class Config> struct Scorer {
    static constexpr u32 ROWS = Config::mma_rows, OCTETS = Config::heads / 8;
    // With four rows a thread ends up with both of its keys, else with one.
    static constexpr u32 RESULTS = ROWS == 4 ? 2 : 1;
    static_assert(ROWS == 1 || ROWS == 2 || ROWS == 4);
    // In TMEM a warp's keys of two slabs lie together.
    static constexpr u32 WARP_KEYS = Config::tmem_columns > 0 ? 32 : 16;
    using Output = typename Config::Output;

    float2 weights[ROWS][OCTETS];
    f32 sums[ROWS][2] = {}, scales[RESULTS] = {};
    // These describe the slab that `sums` belongs to, and `pending` is zero before the first.
    u32 position, pending = 0, length;
    u64 address;

    static DEVICE u32 own_row() { return ROWS == 4 ? lane_index() % 4 : ROWS == 2 ? lane_index() / 2 % 2 : 0; }
    static DEVICE u32 own_key() {
        return threadIdx.x / WARP_SIZE % WARPGROUP_WARPS * WARP_KEYS + lane_index() / 4
               + (ROWS == 4 ? 0 : lane_index() % 2 * 8);
    }

    // `first_key` is where the slab before the first would start.
    DEVICE Scorer(const Parameters& parameters, const Tile& tile, const QuerySlots<Config>& slots, u32 first_row,
                  i32 first_key) {
        u32 row = first_row + own_row(), step = tile.step + smaller(row, tile.rows - 1);
        Range range = range_of<Config::is_paged>(parameters, tile.sequence, step);
        bool is_twin = ROWS == 1 && lane_index() & 2;
        length = row < tile.rows && !is_twin ? range.length : 0;
        i32 key = first_key + own_key();
        position = key - range.start;
        address = byte_address(parameters.out, 0, tile.sequence * parameters.ranges.steps + step, 0)
                  + i64(parameters.is_relative ? i32(position) : key) * parameters.out.col_bytes;

        UNROLL for (u32 mma_row = 0; mma_row < ROWS; ++mma_row) {
            UNROLL for (u32 octet = 0; octet < OCTETS; ++octet) {
                u32 head = octet * 8 + lane_index() % 4 * 2;
                float2 pair = load_shared_f32x2(slots.weight(first_row + mma_row, head));
                auto live = [&](f32 weight, u32 head) {
                    return octet + 1 < OCTETS || head < parameters.heads ? weight : 0.0f;
                };
                weights[mma_row][octet] = {live(pair.x, head), live(pair.y, head + 1)};
            }
        }
    }

    DEVICE void sum_heads(const f32 (&products)[ROWS * OCTETS * 4]) {
        UNROLL for (u32 octet = 0; octet < OCTETS; ++octet) {
            UNROLL for (u32 odd = 0; odd < 2; ++odd) {
                UNROLL for (u32 row = 0; row < ROWS; ++row) {
                    UNROLL for (u32 half = 0; half < 2; ++half) {
                        f32 weight = odd ? weights[row][octet].y : weights[row][octet].x;
                        f32 score = rectify(products[(row * OCTETS + octet) * 4 + half * 2 + odd]);
                        sums[row][half] =
                            octet + odd == 0 ? __fmul_rn(score, weight) : __fmaf_rn(score, weight, sums[row][half]);
                    }
                }
            }
        }
        // Else the next product is issued first, into a second set of registers.
        UNROLL for (auto& pair : sums)
            pin(pair);
    }

    // The order of the additions is the same for any `ROWS`, and so are the bits.
    DEVICE void store(const Parameters& parameters) const {
        UNROLL for (u32 result = 0; result < RESULTS; ++result) {
            f32 total;
            if constexpr (ROWS == 4) {
                total =
                    trade(trade(sums[0][result], sums[1][result], 1), trade(sums[2][result], sums[3][result], 1), 2);
            } else if constexpr (ROWS == 2) {
                total = trade(trade(sums[0][0], sums[0][1], 1), trade(sums[1][0], sums[1][1], 1), 2);
            } else {
                total = trade(sums[0][0], sums[0][1], 1);
                total += __shfl_xor_sync(ALL_LANES, total, 2);
            }
            store_if(position + result * 8 < pending, address + result * 8 * parameters.out.col_bytes,
                     round_to<Output>(total * scales[result]));
        }
    }

    DEVICE void move_on(const Parameters& parameters, u32 keys, u32 scales_address) {
        position += keys;
        address += keys * parameters.out.col_bytes;
        pending = length;
        UNROLL for (u32 result = 0; result < RESULTS; ++result)
            scales[result] = load_shared_f32(scales_address + (own_key() + result * 8) * 4);
    }

    // Predicated, since a branch would make the warp diverge and meet again for every slab.
    static DEVICE void store_if(bool condition, u64 address, f32 value) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.f32 [%0], %1; }"
                     :
                     : "l"(address), "f"(value), "r"(u32(condition))
                     : "memory");
    }

    template <class T> static DEVICE void store_if(bool condition, u64 address, T value) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b16 [%0], %1; }"
                     :
                     : "l"(address), "h"(value.bits), "r"(u32(condition))
                     : "memory");
    }
};

// On the portable path each warp multiplies its own 16 keys of a slab.
template <class Config, u32 VALUES> DEVICE void multiply_in_warp(f32 (&products)[VALUES], u32 keys, u32 queries) {
    const FragmentReader<Side::A, PIECE> reader(threadIdx.x / WARP_SIZE % WARPGROUP_WARPS * PIECE);
    UNROLL for (f32& product : products)
        product = 0.0f;
    // Unrolled, the reads and conversions of later steps would take more registers than there are.
    NO_UNROLL for (u32 step = 0; step < Config::head_size / MMA_K_BYTES; ++step) {
        u32 words[4];
        reader.read(words, keys, 0, step);
        multiply_by_shared<e4m3, 2 * VALUES>(products, words, queries, step);
    }
}

// `in_tmem` is Blackwell's source of products. On other paths the warpgroup multiplies.
template <class Config, class Products>
DEVICE void score_tiles(const Parameters& parameters, QuerySlots<Config> slots, KeyStages<Config> stages, u32 warpgroup,
                        Products in_tmem) {
    constexpr u32 SLABS = Config::stage_keys / MMA_ROWS, STRIDE = KeyStages<Config>::TURNS * Config::stage_keys;
    static_assert(SLABS == 1 || !Config::splits_keys || is_present<Products>);
    // From a warp's keys in the last slab of a stage to those in the first of its next.
    constexpr u32 TO_NEXT_STAGE = is_present<Products> ? STRIDE - 16 : STRIDE / SLABS;
    u32 first_row = Config::splits_keys ? 0 : warpgroup * Config::mma_rows;
    // How far into the next tile this warpgroup's turn comes.
    i32 lead = Config::splits_keys ? warpgroup * Config::stage_keys : 0;
    stages.slot = Config::splits_keys ? warpgroup : 0;

    NO_UNROLL for (;; slots.release(), slots.advance()) {
        slots.wait_until_full();
        Tile tile = slots.read();
        if (tile.rows == 0) break;
        i32 key = tile.first_key + lead;
        if (first_row >= tile.rows) {
            NO_UNROLL for (; key < tile.end_key; key += STRIDE, stages.advance_to_next_turn()) {
                stages.wait_until_full();
                stages.release();
            }
            continue;
        }

        Scorer<Config> scorer(parameters, tile, slots, first_row, key - TO_NEXT_STAGE);
        MmaOperand<true> queries(slots.queries(first_row));
        NO_UNROLL for (; key < tile.end_key; key += STRIDE, stages.advance_to_next_turn()) {
            stages.wait_until_full();
            if constexpr (is_present<Products>) {
                in_tmem.score_stage(parameters, scorer, stages, TO_NEXT_STAGE);
            } else {
                if constexpr (Config::box_keys == 0 && !Config::is_portable) fence_async_proxy();
                MmaOperand<true> keys(stages.keys());
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab) {
                    f32 products[Config::mma_rows * Config::heads / 2];
                    if constexpr (Config::is_portable) {
                        multiply_in_warp<Config>(
                            products, stages.keys() + slab * MMA_ROWS * LINE_BYTES, slots.queries(first_row));
                    } else {
                        wgmma_fence();
                        UNROLL for (u32 step = 0; step < Config::head_size / MMA_K_BYTES; ++step)
                            Config::mma(products, keys.descriptor(slab * MMA_ROWS, step), queries.descriptor(0, step),
                                        step > 0);
                        wgmma_commit();
                        // The slab before is finished while the tensor cores work on this one. This wait
                        // is over already, but without it the shuffles move in between the MMAs.
                        stages.wait_until_full();
                    }
                    scorer.store(parameters);
                    scorer.move_on(parameters, STRIDE / SLABS, stages.scales() + slab * MMA_ROWS * 4);
                    if constexpr (!Config::is_portable) wgmma_wait<0>();
                    pin(products);
                    if (slab + 1 == SLABS) stages.release();
                    scorer.sum_heads(products);
                }
            }
        }
        scorer.store(parameters);
        if constexpr (Config::splits_keys) lead = key - tile.first_key - stages_of<Config>(tile) * Config::stage_keys;
    }
}
