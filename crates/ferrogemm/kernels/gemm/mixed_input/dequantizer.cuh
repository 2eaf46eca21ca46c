// Dequantizes one side's codes into the 16-bit operands of the tensor cores, in registers. That is exact,
// unless a scale takes a value out of BF16's range, or is one of INT4's and has the operands' type.
//
// Of each block, a lane takes eight neighbouring values of one row. That is not the order of K that
// the instruction names, but both sides share it.
#pragma once
#include "gemm/mixed_input/layout.cuh"
#include "gemm/value_factors.cuh"

// Some rows of one side's part of a stage.
template <class Config, class S, u32 ROWS = S::rows> struct Dequantizer {
    static constexpr u32 OCTETS = ROWS / OCTET;
    using Layout = SideLayout<S>;
    using Scales = typename Layout::Scales;
    using ZeroPoints = typename Layout::ZeroPoints;
    using Values = typename S::Values;
    using Scale = typename S::Scale;
    using Compute = typename Config::Compute;
    static constexpr bool PER_BLOCK = S::scales_blocks, PER_STAGE = S::scales_stages;
    // FP4 spread into BF16 needs this factor, unless its scale has taken it in.
    static constexpr u32 TWICE_TWO_TO_126 = 0x7e807e80;
    static constexpr bool TO_BF16 = is_same<Compute, bf16>, IS_NV = is_same<Scale, e4m3>;
    static constexpr bool IS_MXFP4_TO_BF16 = is_fp4<Values> && is_same<Scale, e8m0> && TO_BF16;
    static constexpr bool HAS_ZERO_POINTS = is_present<typename S::ZeroPoint>;
    // Four bits convert most cheaply to pairs of values i and i + 4, so the other side follows that order.
    static constexpr bool INTERLEAVES =
        has_4_bits<typename Config::Weights::Values> || has_4_bits<typename Config::Tokens::Values>;

    // Where in a part this lane reads its first values and scales.
    struct Lane {
        u32 first_row = 0;
        u32 values =
            kept(has_4_bits<Values>
                     ? Layout::offset(first_row + lane_index() % OCTET, lane_index() / OCTET * Layout::BLOCK_BYTES)
                     : Layout::offset(first_row + lane_row(), lane_index() % 4 * Layout::BLOCK_BYTES / 4));
        u32 scales = S::scales_values ? kept(row_of<Scales>()) : 0;
        u32 zero_points = HAS_ZERO_POINTS ? kept(row_of<ZeroPoints>()) : 0;

        template <class Entries> DEVICE u32 row_of() const {
            return Entries::START + (first_row + lane_row()) * Entries::ROW_BYTES;
        }
    };

    Lane lane;
    u32 part, stage;
    u32 packed_codes[OCTETS][STAGE_BLOCKS];
    // Where scales go into the values: this lane's for each block, in one word.
    u32 scale_codes[OCTETS];
    // INT4's, with a stage's first group in the lowest bits. Its four scales may need a second word.
    u32 later_scales[OCTETS], zero_points[OCTETS];

    DEVICE Dequantizer(Lane lane, u32 part, u32 stage) : lane(lane), part(part), stage(stage) {
        UNROLL for (u32 octet = 0; octet < OCTETS; ++octet) {
            if constexpr (has_4_bits<Values>) load_matrices(packed_codes[octet], octet_of_values(octet) + lane.values);
            const u32 address = part + lane.scales + octet * OCTET * Scales::ROW_BYTES;
            if constexpr (is_int4<Values>) {
                read_groups(octet, address);
            } else if constexpr (IS_NV) {
                const float2 words = load_shared_f32x2(address);
                scale_codes[octet] =
                    __byte_perm(__float_as_uint(words.x), __float_as_uint(words.y), lane_index() & 2 ? 0x7531 : 0x6420);
            } else if constexpr (S::scales_values) {
                scale_codes[octet] = __float_as_uint(load_shared_f32(address));
                if (Scales::SHARES_WORDS)
                    scale_codes[octet] = __byte_perm(scale_codes[octet], 0, stage % WORD_BYTES * 0x1111);
            }
        }
    }

    DEVICE bool has_small_scales() const {
        u32 all = 0;
        UNROLL for (u32 octet = 0; octet < OCTETS; ++octet)
            all |= scale_codes[octet];
        return are_small_scales(all);
    }

    template <bool SMALL_SCALES = false> DEVICE void read(u32 (&pairs)[4], u32 octet, u32 block) const {
        const u32 group = is_int4<Values> ? block * BLOCK_K / S::k_per_scale : block;
        if constexpr (is_int4<Values>) {
            spread_int4<Compute>(pairs, packed_codes[octet][block],
                                 int4_offsets<S, Compute>(zero_points[octet], group));
        } else if constexpr (is_fp4<Values>) {
            spread_fp4<Compute>(pairs, packed_codes[octet][block]);
            if (TO_BF16 && !IS_NV && !SMALL_SCALES) multiply_pairs<bf16>(pairs, TWICE_TWO_TO_126);
        } else {
            const u32 address = octet_of_values(octet) + (lane.values ^ block * Layout::BLOCK_BYTES);
            if constexpr (sizeof(Values) == 2) read_16_bit(pairs, address);
            else read_fp8(pairs, address);
        }
        if constexpr (S::scales_values)
            multiply_pairs<Compute>(pairs, twice(factors<SMALL_SCALES>(octet, group / 2), group % 2));
    }

    DEVICE f32 scale(u32 row, u32 block) const { return scale_in(part, stage, lane.first_row + row, block); }

    // The scale of a sum, for any row of any part.
    static DEVICE f32 scale_in(u32 part, u32 stage, u32 row, u32 block) {
        const u32 address = part + Scales::START + row * Scales::ROW_BYTES + Scales::first_byte(stage)
                            + block * Scales::PER_STAGE / STAGE_BLOCKS * sizeof(Scale);
        if constexpr (is_same<Scale, e8m0>) return to_f32(e8m0{load_shared_byte(address)});
        else if constexpr (sizeof(Scale) == 2) return to_f32(Scale{u16(load_shared_u16(address))});
        else return load_shared_f32(address);
    }

    // Those of this lane's rows. A side without scales to apply here has ones, which cost nothing.
    template <bool APPLIES> DEVICE void read_row_scales(f32 (&scales)[OCTETS], u32 block) const {
        UNROLL for (u32 octet = 0; octet < OCTETS; ++octet)
            scales[octet] = APPLIES ? scale(octet * OCTET + lane_row(), block) : 1.0f;
    }

private:
    DEVICE u32 octet_of_values(u32 octet) const { return part + octet * OCTET * Layout::ROW_BYTES; }

    DEVICE void read_groups(u32 octet, u32 scales) {
        if constexpr (S::scales_values) read_entries<Scales>(scale_codes[octet], later_scales[octet], scales, stage);
        read_entries<ZeroPoints>(zero_points[octet], zero_points[octet],
                                 part + lane.zero_points + octet * OCTET * ZeroPoints::ROW_BYTES, stage);
    }

    static DEVICE void read_16_bit(u32 (&pairs)[4], u32 address) {
        const int4 vector = load_shared_i32x4(address);
        const i32 words[] = {vector.x, vector.y, vector.z, vector.w};
        UNROLL for (u32 pair = 0; pair < 4; ++pair)
            pairs[pair] =
                INTERLEAVES ? __byte_perm(words[pair / 2], words[pair / 2 + 2], pair % 2 == 0 ? 0x5410 : 0x7632)
                            : words[pair];
    }

    static DEVICE void read_fp8(u32 (&pairs)[4], u32 address) {
        const float2 vector = load_shared_f32x2(address);
        const u32 first = __float_as_uint(vector.x), second = __float_as_uint(vector.y);
        const u32 words[] = {INTERLEAVES ? __byte_perm(first, second, 0x5140) : first,
                             INTERLEAVES ? __byte_perm(first, second, 0x7362) : second};
        fp8_to_f16<Values>(pairs, words);
        if constexpr (TO_BF16) {
            UNROLL for (u32& pair : pairs)
                pair = pack_pair<bf16>(half_to_f32(pair, 0), half_to_f32(pair, 1));
        }
    }

    // What multiplies the values of two neighbouring blocks, or groups of INT4.
    template <bool SMALL_SCALES> DEVICE u32 factors(u32 octet, u32 half) const {
        if constexpr (is_int4<Values>) return half == 0 ? scale_codes[octet] : later_scales[octet];
        else if constexpr (IS_NV) return nv_factors<Compute>(scale_codes[octet], half);
        else return mx_factors<SMALL_SCALES>(scale_codes[octet], half);
    }
};
