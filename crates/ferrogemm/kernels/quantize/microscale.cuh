// Quantization to the MX formats and NVFP4, whose blocks run along the rows. The input is read once.
#pragma once
#include "common/elementwise.cuh"
#include "common/microscale.cuh"

template <class Config> struct Microscaler {
    using Input = typename Config::Input;
    using Values = typename Config::Values;
    static constexpr bool IS_NV = is_same<typename Config::Scale, e4m3>;
    static constexpr u32 CHUNK = Config::CHUNK, BLOCK = IS_NV ? 16 : 32, PER_ELEMENT = VALUES_PER_ELEMENT<Values>;

    TileOrigin tile;
    const Strided& words;
    GlobalMatrix<Input, Config::VECTORS> x;
    GlobalMatrix<Byte, Config::VECTORS> values;
    GlobalMatrix<Byte> scales;
    f32 of_tensor = 1.0f;
    bool rounds_up;

    // The values have `rows` and `cols`, which `x` has either way round.
    DEVICE Microscaler(const Parameters& parameters, u32 rows, u32 cols)
        : tile(begin_tile<Config>(parameters.grid)), words(parameters.scales) {
        x = x.of(parameters.x, tile.batch, parameters.grid.rows, parameters.grid.cols);
        values = values.of(parameters.values, tile.batch, rows, cols / PER_ELEMENT);
        scales = scales.of(parameters.scales, tile.batch, rows, ceil_div(cols, BLOCK));
        if (IS_NV && parameters.tensor_scale.address != 0)
            of_tensor = element<f32>(parameters.tensor_scale, tile.batch, 0, 0);
        rounds_up = parameters.rounds_scales_up;
    }

    // Packed scales lie as `WordOrder` of ops/quantize/packed.rs says.
    DEVICE Byte& scale_at(u32 row, u32 block) const {
        if constexpr (Config::PACKS_SCALES) {
            constexpr u32 PER_WORD = 4, WORD_TILE_ROWS = 128, BANDS = 4, BAND_ROWS = WORD_TILE_ROWS / BANDS;
            const u32 index = tile.batch * scales.cols + block, word = index / PER_WORD;
            const u32 place = row % BAND_ROWS * BANDS + row % WORD_TILE_ROWS / BAND_ROWS;
            const u64 address = Config::TILES_WORDS ? byte_address(words, row / WORD_TILE_ROWS, word, place)
                                                    : byte_address(words, 0, row, word);
            return *global_pointer<Byte>(address + index % PER_WORD);
        } else {
            return scales.at(row, block);
        }
    }

    // Quantizes a run of COUNT values. The other runs of its block are in lanes that lie STEP apart.
    template <u32 COUNT, u32 STEP, class F> DEVICE void quantize_run(u32 row, u32 col, F value) const {
        Amax<Input> amax;
        UNROLL for (u32 index = 0; index < COUNT; ++index)
            amax.include(value(index));
        amax.template merge_lanes<BLOCK / COUNT, STEP>();
        f32 largest = amax.value();
        if constexpr (Config::PACKS_SCALES)
            largest = __uint_as_float(larger(__float_as_uint(largest), __float_as_uint(SMALLEST_AMAX)));
        const Microscale scale =
            IS_NV ? Microscale::nv(largest, of_tensor) : Microscale::mx<Values>(largest, rounds_up);
        if (col % BLOCK == 0 && scales.contains(row, col / BLOCK)) scale_at(row, col / BLOCK) = {scale.bits};
        values.store(row, col / PER_ELEMENT, scale.apply<Values, COUNT>(value));
    }

    DEVICE void along_rows() const {
        const Stripes<Config> stripes(tile);
        Chunk<Input, CHUNK> chunks[stripes.COUNT];
        UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe)
            chunks[stripe] = x.template load<CHUNK>(stripes.row(stripe), stripes.col);
        UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe)
            quantize_run<CHUNK, 1>(stripes.row(stripe), stripes.col, [&](u32 index) { return chunks[stripe][index]; });
    }

    DEVICE void down_columns() const {
        const Patch<Config> patch(tile);
        Chunk<Input, CHUNK> chunks[patch.HEIGHT];
        UNROLL for (u32 down = 0; down < patch.HEIGHT; ++down)
            chunks[down] = x.template load<CHUNK>(patch.row + down, patch.col);
        UNROLL for (u32 across = 0; across < CHUNK; ++across)
            quantize_run<Patch<Config>::HEIGHT, Patch<Config>::LANES_ACROSS>(
                patch.col + across, patch.row, [&](u32 down) { return chunks[down][across]; });
    }
};

template <class Config> DEVICE void microscale_rows(const Parameters& parameters) {
    Microscaler<Config>(parameters, parameters.grid.rows, parameters.grid.cols).along_rows();
}

// For a column-major input. The parameters describe its transpose.
template <class Config> DEVICE void microscale_columns(const Parameters& parameters) {
    Microscaler<Config>(parameters, parameters.grid.cols, parameters.grid.rows).down_columns();
}
