// Logits of MXFP8 queries and keys, on any card. One scale for a whole row cannot stand for theirs, since E4M3 has no
// range to spare, so both go to BF16, which holds them exactly. A block scores one query against a share of its keys.
#pragma once
#include "common/low_precision.cuh"
#include "common/quad.cuh"
#include "indexer/keys.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/mma.cuh"

template <class Config> struct Mxfp8Scorer {
    // Any order of K will do that both operands share, so each lane of a quad takes a whole quarter of a vector.
    static constexpr u32 BLOCK = 32, QUARTER = Config::HEAD_SIZE / QUAD, PAIRS = QUARTER / 2;
    // A product covers two octets of keys and one of heads.
    static constexpr u32 OCTET = WARP_SIZE / QUAD, KEY_OCTETS = WARP_SIZE / OCTET;

    // The query, as each lane hands it to the tensor cores.
    struct Query {
        struct alignas(16) Fragments { u32 pairs[4]; };
        Fragments heads[Config::MAX_HEADS / OCTET][PAIRS / 4][WARP_SIZE];
        f32 weights[Config::MAX_HEADS];
    };

    // This lane's quarter of a head or a key, times its scale. A vector that is not live gives zeros.
    static DEVICE void read(u32 (&pairs)[PAIRS], u64 values, u64 col_bytes, u64 scales, bool is_live) {
        const u32 first = lane_index() % QUAD * QUARTER;
        const GlobalMatrix<Byte, Config::VECTORS> vector{values, 0, col_bytes, is_live, Config::HEAD_SIZE};
        const auto codes = vector.template load<QUARTER>(0, first);
        const f32 scale = is_live ? to_f32(*global_pointer<e8m0>(scales + first / BLOCK)) : 0.0f;
        const auto value = [&](u32 index) { return value_of<e4m3>(codes.words, index) * scale; };
        UNROLL for (u32 pair = 0; pair < PAIRS; ++pair)
            pairs[pair] = pack_pair<bf16>(value(2 * pair), value(2 * pair + 1));
    }

    static DEVICE void read_query(Query& query, const Parameters& parameters, u32 row) {
        const u32 sequence = row / parameters.ranges.steps, step = row % parameters.ranges.steps;
        NO_UNROLL for (u32 head = threadIdx.x / QUAD; head < round_up(parameters.heads, OCTET);
                       head += Config::THREADS / QUAD) {
            const bool is_live = head < parameters.heads;
            u32 pairs[PAIRS];
            read(pairs, byte_address(parameters.q, step, head, 0) + sequence * parameters.sequence_bytes,
                 parameters.q.col_bytes, byte_address(parameters.q_scales, sequence, step, head), is_live);
            UNROLL for (u32 pair = 0; pair < PAIRS; pair += 4)
                query.heads[head / OCTET][pair / 4][lane_index()] = {
                    {pairs[pair], pairs[pair + 1], pairs[pair + 2], pairs[pair + 3]}};
            if (lane_index() % QUAD == 0)
                query.weights[head] = is_live ? element<f32>(parameters.weights, 0, row, head) : 0.0f;
        }
    }

    static DEVICE void read_key(u32 (&pairs)[PAIRS], const Parameters& parameters, u32 sequence, u32 key) {
        if constexpr (Config::IS_PAGED) {
            const Pages& pages = parameters.pages;
            const Place place = place_of(pages, sequence, key);
            const u64 page = pages.address + place.page * pages.step_bytes;
            const u64 scales = page + u64(pages.list.size.value) * Config::HEAD_SIZE + u64(place.offset) * sizeof(u32);
            read(pairs, page + u64(place.offset) * Config::HEAD_SIZE, 1, scales, true);
        } else {
            read(pairs, byte_address(parameters.keys, 0, key, 0), parameters.keys.col_bytes,
                 byte_address(parameters.key_scales, 0, 0, key), true);
        }
    }

    // The logit of the key that this lane's quad holds in octet `lane % QUAD`. The whole warp calls it.
    static DEVICE f32 score(const u32 (&keys)[KEY_OCTETS][PAIRS], const Query& query, u32 heads) {
        f32 sums[KEY_OCTETS] = {};
        NO_UNROLL for (u32 octet = 0; octet * OCTET < heads; ++octet) {
            f32 products[2 * KEY_OCTETS] = {};
            UNROLL for (u32 part = 0; part < PAIRS / 4; ++part) {
                const auto fragments = query.heads[octet][part][lane_index()];
                UNROLL for (u32 pair = 0; pair < 4; pair += 2) {
                    UNROLL for (u32 upper = 0; upper < KEY_OCTETS; upper += 2) {
                        const u32 at = part * 4 + pair, lower = upper + 1;
                        warp_mma<bf16>(products + 2 * upper,
                                       {keys[upper][at], keys[lower][at], keys[upper][at + 1], keys[lower][at + 1]},
                                       fragments.pairs[pair], fragments.pairs[pair + 1]);
                    }
                }
            }
            UNROLL for (u32 index = 0; index < 2 * KEY_OCTETS; ++index) {
                const f32 weight = query.weights[octet * OCTET + lane_index() % QUAD * 2 + index % 2];
                // Unlike `fmaxf`, this keeps a NaN.
                sums[index / 2] = __fmaf_rn(products[index] < 0.0f ? 0.0f : products[index], weight, sums[index / 2]);
            }
        }
        u32 shares[QUAD];
        UNROLL for (u32 index = 0; index < QUAD; ++index)
            shares[index] = __float_as_uint(sums[index]);
        transpose_quad(shares, lane_index());
        f32 logit = 0.0f;
        UNROLL for (u32 share : shares)
            logit += __uint_as_float(share);
        return logit;
    }
};

template <class Config> DEVICE void mxfp8_logits(const Parameters& parameters) {
    using Scorer = Mxfp8Scorer<Config>;
    using Output = typename Config::Output;
    __shared__ typename Scorer::Query query;
    const u32 row = blockIdx.x / parameters.parts, first_of_block = blockIdx.x % parameters.parts * Config::THREADS;
    const u32 stride = parameters.parts * Config::THREADS;
    wait_for_previous_kernel();
    allow_next_kernel();

    const Range range = range_of_row<Config::IS_PAGED>(parameters, row);
    const u32 length = range.length, first_col = Config::IS_PAGED || parameters.is_relative ? 0 : range.start;
    if (parameters.fills) {
        NO_UNROLL for (u32 col = first_of_block + threadIdx.x; col < parameters.cols; col += stride)
            if (col - first_col >= length)
                element<Output>(parameters.out, 0, row, col) = round_to<Output>(__uint_as_float(0xff800000));
    }
    if (first_of_block >= length) return;
    Scorer::read_query(query, parameters, row);
    __syncthreads();

    NO_UNROLL for (u32 first = first_of_block + warp_index() * WARP_SIZE; first < length; first += stride) {
        const auto position = [&](u32 octet) { return first + octet * Scorer::OCTET + lane_index() / QUAD; };
        u32 keys[Scorer::KEY_OCTETS][Scorer::PAIRS];
        UNROLL for (u32 octet = 0; octet < Scorer::KEY_OCTETS; ++octet)
            Scorer::read_key(keys[octet], parameters, row / parameters.ranges.steps,
                             range.start + smaller(position(octet), length - 1));
        const f32 logit = Scorer::score(keys, query, parameters.heads);
        const u32 own = position(lane_index() % QUAD);
        if (own < length) element<Output>(parameters.out, 0, row, first_col + own) = round_to<Output>(logit);
        __syncwarp();
    }
}
