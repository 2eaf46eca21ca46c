// Block quantization to E4M3. The input is read from memory once.
#pragma once
#include "common/elementwise.cuh"
#include "common/block_scale.cuh"

template <class Config> struct Quantizer {
    using Input = typename Config::Input;
    static constexpr u32 CHUNK = Config::CHUNK;
    using InputChunk = Chunk<Input, CHUNK>;

    TileOrigin tile;
    GlobalMatrix<Input, Config::VECTOR_LOADS> x;
    GlobalMatrix<e4m3, Config::VECTOR_STORES> values;
    GlobalMatrix<f32> scales;
    bool power_of_two;

    DEVICE explicit Quantizer(const Parameters& parameters) : tile(begin_tile<Config>(parameters.grid)) {
        const u32 rows = parameters.grid.rows, cols = parameters.grid.cols;
        x = x.of(parameters.x, tile.batch, rows, cols);
        values = values.of(parameters.values, tile.batch, rows, cols);
        scales = scales.of(parameters.scales, tile.batch, rows, cols);
        power_of_two = parameters.power_of_two_scales;
    }

    DEVICE InputChunk load(u32 row, u32 col) const { return x.template load<CHUNK>(row, col); }

    DEVICE void store(u32 row, u32 col, const InputChunk& chunk, f32 reciprocal) const {
        values.store(row, col,
                     Chunk<e4m3, CHUNK>::rounded([&](u32 index) { return to_f32(chunk[index]) * reciprocal; }));
    }

    DEVICE static void include(Amax<Input>& amax, const InputChunk& chunk) {
        UNROLL for (u32 index = 0; index < CHUNK; ++index)
            amax.include(chunk[index]);
    }

    // The scale of everything that the threads of the block have seen.
    DEVICE BlockScale common_scale(Amax<Input> amax) const {
        constexpr u32 WARPS = Config::THREADS / WARP_SIZE;
        __shared__ u32 of_warp[WARPS];
        amax.template merge_lanes<WARP_SIZE>();
        if (lane_index() == 0) of_warp[threadIdx.x / WARP_SIZE] = amax.bits;
        __syncthreads();
        UNROLL for (u32 warp = 0; warp < WARPS; ++warp)
            amax.bits = larger(amax.bits, of_warp[warp]);
        return BlockScale::of(amax, power_of_two);
    }

    DEVICE void per_token() const {
        const Stripes<Config> stripes(tile);
        InputChunk chunks[stripes.COUNT];
        UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe)
            chunks[stripe] = load(stripes.row(stripe), stripes.col);

        // Dividing is slow, so each of a row's first lanes does it for one stripe.
        constexpr u32 LANES = stripes.LANES;
        const u32 lane = lane_index() % LANES;
        Amax<Input> own;
        UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
            Amax<Input> amax;
            include(amax, chunks[stripe]);
            amax.template merge_lanes<LANES>();
            if (stripe == lane) own = amax;
        }
        const BlockScale scale = BlockScale::of(own, power_of_two);
        if (lane < stripes.COUNT && stripes.row(lane) < x.rows)
            scales.at(stripes.row(lane), tile.col / Config::TILE_COLS) = scale.scale;
        UNROLL for (u32 stripe = 0; stripe < stripes.COUNT; ++stripe) {
            const f32 reciprocal = __shfl_sync(ALL_LANES, scale.reciprocal, lane_index() - lane + stripe);
            store(stripes.row(stripe), stripes.col, chunks[stripe], reciprocal);
        }
    }

    DEVICE void per_channel() const {
        const Patch<Config> patch(tile);
        static_assert(patch.LANES_DOWN == CHUNK, "each lane writes the scale of one column");
        InputChunk chunks[patch.HEIGHT];
        UNROLL for (u32 down = 0; down < patch.HEIGHT; ++down)
            chunks[down] = load(patch.row + down, patch.col);

        Amax<Input> own;
        UNROLL for (u32 across = 0; across < CHUNK; ++across) {
            Amax<Input> amax;
            UNROLL for (u32 down = 0; down < patch.HEIGHT; ++down)
                amax.include(chunks[down][across]);
            amax.template merge_lanes<Patch<Config>::LANES_DOWN, Patch<Config>::LANES_ACROSS>();
            if (across == patch.lane_down) own = amax;
        }
        const BlockScale scale = BlockScale::of(own, power_of_two);
        const u32 own_col = patch.col + patch.lane_down;
        if (own_col < x.cols) scales.at(tile.row / Config::TILE_ROWS, own_col) = scale.scale;

        f32 reciprocals[CHUNK];
        UNROLL for (u32 across = 0; across < CHUNK; ++across)
            reciprocals[across] = __shfl_sync(
                ALL_LANES, scale.reciprocal, across * patch.LANES_ACROSS + lane_index() % patch.LANES_ACROSS);
        store_patch(patch, [&](u32 down, u32 across) { return to_f32(chunks[down][across]) * reciprocals[across]; });
    }

    DEVICE void per_block() const {
        const Patch<Config> patch(tile);
        InputChunk chunks[patch.HEIGHT];
        UNROLL for (u32 down = 0; down < patch.HEIGHT; ++down)
            chunks[down] = load(patch.row + down, patch.col);
        Amax<Input> amax;
        UNROLL for (u32 down = 0; down < patch.HEIGHT; ++down)
            include(amax, chunks[down]);
        const BlockScale scale = common_scale(amax);
        if (threadIdx.x == 0) scales.at(tile.row / Config::TILE_ROWS, tile.col / Config::TILE_COLS) = scale.scale;
        store_patch(patch, [&](u32 down, u32 across) { return scale.apply(chunks[down][across]); });
    }

    template <class F> DEVICE void store_patch(const Patch<Config>& patch, F value) const {
        if constexpr (Config::TRANSPOSED_STORES) {
            UNROLL for (u32 across = 0; across < CHUNK; ++across) {
                const auto column =
                    Chunk<e4m3, Patch<Config>::HEIGHT>::rounded([&](u32 down) { return value(down, across); });
                values.transposed().store(patch.col + across, patch.row, column);
            }
        } else {
            UNROLL for (u32 down = 0; down < patch.HEIGHT; ++down) {
                const auto row = Chunk<e4m3, CHUNK>::rounded([&](u32 across) { return value(down, across); });
                values.store(patch.row + down, patch.col, row);
            }
        }
    }

    // A row can outgrow the registers, so its second reading comes from the caches.
    DEVICE void per_row() const {
        Amax<Input> amax;
        sweep_row([&](u32, const InputChunk& chunk) { include(amax, chunk); });
        const BlockScale scale = common_scale(amax);
        if (threadIdx.x == 0) scales.at(tile.row, 0) = scale.scale;
        sweep_row([&](u32 col, const InputChunk& chunk) { store(tile.row, col, chunk, scale.reciprocal); });
    }

    template <class F> DEVICE void sweep_row(F visit) const {
        constexpr u32 IN_FLIGHT = 4, STEP = Config::THREADS * CHUNK;
        NO_UNROLL for (u32 col = threadIdx.x * CHUNK; col < x.cols; col += IN_FLIGHT * STEP) {
            InputChunk chunks[IN_FLIGHT];
            UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part)
                chunks[part] = load(tile.row, col + part * STEP);
            UNROLL for (u32 part = 0; part < IN_FLIGHT; ++part)
                visit(col + part * STEP, chunks[part]);
        }
    }
};

template <class Config> DEVICE void quantize_per_token(const Parameters& parameters) {
    Quantizer<Config>(parameters).per_token();
}
template <class Config> DEVICE void quantize_per_channel(const Parameters& parameters) {
    Quantizer<Config>(parameters).per_channel();
}
template <class Config> DEVICE void quantize_per_block(const Parameters& parameters) {
    Quantizer<Config>(parameters).per_block();
}
template <class Config> DEVICE void quantize_per_row(const Parameters& parameters) {
    Quantizer<Config>(parameters).per_row();
}
