// The products of one stage on Hopper's tensor cores: a warp's weights, decoded in its registers, by
// the tokens that all warps of the block have decoded into shared memory.
#pragma once
#include "mixed/decoder.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "sm90/ring.cuh"

// A slot has two lines for each token, and its scale if that multiplies the sums. With three slots,
// one warpgroup can load and decode while the other multiplies.
template <class K> struct DecodedTokens : Ring<3> {
    using Decoder = StageDecoder<K, typename K::Tokens>;
    static constexpr u32 SLOTS = 3, LINES_BYTES = 2 * K::tile_cols * LINE_BYTES, SCALES = SLOTS * LINES_BYTES;
    static constexpr u32 SLOTS_BYTES = SCALES + SLOTS * K::tile_cols * sizeof(f32);

    u32 shared;

    DEVICE u32 lines() const { return shared + slot * LINES_BYTES; }
    DEVICE u32 scale(u32 token) const { return shared + SCALES + (slot * K::tile_cols + token) * sizeof(f32); }

    // Adds one warp's tokens. Each lane's four pairs go to the places of K that its weights have.
    DEVICE void push(const Decoder& tokens, u32 first_token) {
        constexpr u32 BLOCKS_PER_LINE = STAGE_BLOCKS / 2;
        u32 pairs[Decoder::OCTETS][STAGE_BLOCKS][4];
        UNROLL for (u32 unit = 0; unit < Decoder::OCTETS * STAGE_BLOCKS; ++unit)
            tokens.read(pairs[unit / STAGE_BLOCKS][unit % STAGE_BLOCKS], unit / STAGE_BLOCKS, unit % STAGE_BLOCKS);
        wait_until_free();
        UNROLL for (u32 unit = 0; unit < Decoder::OCTETS * STAGE_BLOCKS; ++unit) {
            const u32 octet = unit / STAGE_BLOCKS, block = unit % STAGE_BLOCKS;
            const u32 first_line = block / BLOCKS_PER_LINE * K::tile_cols + first_token + octet * OCTET;
            const u32 byte = block % BLOCKS_PER_LINE * (LINE_BYTES / BLOCKS_PER_LINE) + lane_index() / OCTET * VECTOR_BYTES;
            store_matrices(lines() + first_line * LINE_BYTES + swizzled<LINE_BYTES>(lane_index() % OCTET * LINE_BYTES + byte), pairs[octet][block]);
        }
        if constexpr (Decoder::PER_STAGE)
            if (lane_index() < K::Tokens::rows) store_shared(scale(first_token + lane_index()), __float_as_uint(tokens.scale(lane_index(), 0)));
        publish_shared_writes();
        __syncwarp();
        if (lane_index() == 0) filled().arrive();
        __syncwarp();
        advance();
    }
};

template <class K> struct WideSums {
    using Weights = StageDecoder<K, typename K::Weights>;
    using Tokens = typename DecodedTokens<K>::Decoder;
    static constexpr u32 SLABS = K::Weights::rows / WARP_ROWS, VALUES = K::tile_cols / 2;
    static constexpr bool SCALES_STAGES = Weights::PER_STAGE || Tokens::PER_STAGE;
    static_assert(!Weights::PER_BLOCK && !Tokens::PER_BLOCK);

    f32 values[SLABS][VALUES] = {};

    // The whole warpgroup calls this.
    DEVICE void add_stage(const Weights& weights, const DecodedTokens<K>& tokens) {
        if constexpr (SCALES_STAGES) {
            f32 of_stage[SLABS][VALUES];
            multiply(of_stage, weights, tokens);
            add_scaled(of_stage, weights, tokens);
        } else {
            multiply(values, weights, tokens);
        }
    }

private:
    // Each block is decoded while the one before it is multiplied.
    static DEVICE void multiply(f32 (&sums)[SLABS][VALUES], const Weights& weights, const DecodedTokens<K>& tokens) {
        const bool has_small_scales = Weights::IS_MXFP4_TO_BF16 && weights.has_small_scales();
        tokens.wait_until_filled();
        const MmaOperand<true> lines(tokens.lines());
        UNROLL for (u32 block = 0; block < STAGE_BLOCKS; ++block) {
            if (block >= 2) mma_wait<1>();
            u32 rows[Weights::OCTETS][4];
            // Warps may differ here, but must all reach the same matrix instructions.
            if (has_small_scales) UNROLL for (u32 octet = 0; octet < Weights::OCTETS; ++octet) weights.template read<true>(rows[octet], octet, block);
            else UNROLL for (u32 octet = 0; octet < Weights::OCTETS; ++octet) weights.read(rows[octet], octet, block);
            mma_begin();
            UNROLL for (u32 half = 0; half < 2; ++half) {
                const u32 step = block * 2 + half;
                UNROLL for (u32 slab = 0; slab < SLABS; ++slab) {
                    const u32 *upper = rows[slab * 2] + half * 2, *lower = rows[slab * 2 + 1] + half * 2;
                    K::mma(sums[slab], {upper[0], lower[0], upper[1], lower[1]},
                           lines.descriptor(step / MMAS_PER_LINE * K::tile_cols, step % MMAS_PER_LINE), !SCALES_STAGES || step > 0);
                }
            }
            mma_commit();
        }
        mma_wait<0>();
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab) pin(sums[slab]);
    }

    DEVICE void add_scaled(const f32 (&terms)[SLABS][VALUES], const Weights& weights, const DecodedTokens<K>& tokens) {
        f32 row_scales[Weights::OCTETS];
        weights.template read_row_scales<Weights::PER_STAGE>(row_scales, 0);
        UNROLL for (u32 first = 0; first < VALUES; first += 4) {
            const float2 col_scales = Tokens::PER_STAGE ? load_shared_f32x2(tokens.scale(value_col(first) + lane_col())) : float2{1.0f, 1.0f};
            UNROLL for (u32 turn = 0; turn < SLABS * 4; ++turn) {
                const u32 slab = turn / 4, value = first + turn % 4;
                const f32 scale = row_scales[turn / 2] * (turn % 2 == 0 ? col_scales.x : col_scales.y);
                values[slab][value] = __fmaf_rn(terms[slab][value], scale, values[slab][value]);
            }
        }
    }
};
