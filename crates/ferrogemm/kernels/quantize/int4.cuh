// Quantization to INT4, whose groups run along the rows. It gives the same bits as `ops/quantize/int4/cpu.rs`.
#pragma once
#include "common/elementwise.cuh"
#include "common/microscale.cuh"

// From 2^23 on, a sum rounds to a whole number. The anchor is even, so ties go the way they would without it.
DEVICE u32 nearest_code(f32 steps, u32 zero_point) {
    constexpr f32 ANCHOR = 3 << 22;
    const f32 lowest = -f32(zero_point), within = fminf(fmaxf(steps, lowest), lowest + INT4_LARGEST);
    return __float_as_uint(__fadd_rn(within, ANCHOR)) - __float_as_uint(ANCHOR) + zero_point;
}

template <class Config> struct Int4Group {
    using Values = Chunk<typename Config::Input, Config::CHUNK>;

    f32 scale;
    u32 zero_point = INT4_MIDDLE;

    // The group's other chunks are in the neighbouring lanes. The whole warp calls this.
    DEVICE Int4Group(const Parameters& parameters, const Values& chunk) {
        constexpr u32 LANES = Config::GROUP / Config::CHUNK;
        Amax<f32> below, above;
        UNROLL for (u32 index = 0; index < Config::CHUNK; ++index) {
            const f32 value = to_f32(chunk[index]);
            const bool is_below = Config::HAS_ZERO_POINTS && value < 0.0f;
            below.include(is_below ? value : 0.0f), above.include(is_below ? 0.0f : value);
        }
        above.template merge_lanes<LANES>();
        f32 half_range = above.value();
        if constexpr (Config::HAS_ZERO_POINTS) {
            below.template merge_lanes<LANES>();
            half_range = __fadd_rn(__fmul_rn(below.value(), 0.5f), __fmul_rn(above.value(), 0.5f));
        }
        const f32 step = __fdiv_rn(half_range, INT4_LARGEST / 2.0f);
        scale = to_f32(
            round_to<typename Config::Scale>(fminf(fmaxf(step, parameters.least_scale), parameters.largest_scale)));
        if (larger(below.bits, above.bits) >= F32_INFINITE) scale = __uint_as_float(F32_NAN);
        else if (Config::HAS_ZERO_POINTS) zero_point = nearest_code(__fdiv_rn(below.value(), scale), 0);
    }

    DEVICE Codes<i4x2, Config::CHUNK> encode(const Values& chunk) const {
        Codes<i4x2, Config::CHUNK> codes;
        UNROLL for (u32 index = 0; index < Config::CHUNK; ++index) {
            const f32 steps = __fdiv_rn(to_f32(chunk[index]), scale);
            codes.words[index / 8] |= nearest_code(scale == scale ? steps : 0.0f, zero_point) << index % 8 * 4;
        }
        return codes;
    }

    // A conversion would give another NaN than the CPU's.
    DEVICE typename Config::Scale stored_scale() const {
        constexpr u16 NOT_A_NUMBER = is_same<typename Config::Scale, bf16> ? 0x7fc0 : 0x7e00;
        return {scale == scale ? round_to<typename Config::Scale>(scale).bits : NOT_A_NUMBER};
    }
};

template <class Config> DEVICE void quantize_int4(const Parameters& parameters) {
    using Group = Int4Group<Config>;
    const TileOrigin tile = begin_tile<Config>(parameters.grid);
    const u32 rows = parameters.grid.rows, cols = parameters.grid.cols;
    const auto x = GlobalMatrix<typename Config::Input, Config::VECTORS>::of(parameters.x, tile.batch, rows, cols);
    const auto values = GlobalMatrix<Byte, Config::VECTORS>::of(parameters.values, tile.batch, rows, cols / 2);
    const Stripes<Config> stripes(tile);

    typename Group::Values chunks[stripes.COUNT];
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe)
        chunks[stripe] = x.template load<Config::CHUNK>(stripes.row(stripe), stripes.col);
    UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
        const Group group(parameters, chunks[stripe]);
        const u32 row = stripes.row(stripe), index = stripes.col / Config::GROUP;
        values.store(row, stripes.col / 2, group.encode(chunks[stripe]));
        if (stripes.col % Config::GROUP == 0 && x.contains(row, stripes.col)) {
            element<typename Config::Scale>(parameters.scales, tile.batch, row, index) = group.stored_scale();
            if (Config::HAS_ZERO_POINTS) element<u8>(parameters.zero_points, tile.batch, row, index) = group.zero_point;
        }
    }
}
