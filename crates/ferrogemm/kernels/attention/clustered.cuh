// Decoding over a 16-bit cache where there is too little work to hide any latency. A cluster takes one tile of at
// most 16 rows, its blocks take the steps in turn, and they merge their results through each other's shared
// memory. So there is no schedule to derive and no second launch, and a block leaves room for a compact GEMM.
//
// Each warp takes 16 of a step's keys through a pipeline of its own.
#pragma once
#include "attention/gather.cuh"
#include "attention/sm80_products.cuh"
#include "attention/stored_result.cuh"
#include "ptx/dependent_launch.cuh"

template <class Config> struct ClusteredAttention {
    static constexpr u32 WARPS = Config::threads / WARP_SIZE, LARGEST_CLUSTER = 8;
    struct OfWarp : Config { static constexpr u32 tile_keys = Config::tile_keys / WARPS; };
    using Rows = Gatherer<OfWarp, WARP_SIZE>;
    using Finder = KeyFinder<Config>;
    using Result = StoredResult<Config>;
    using Sums = WarpAttention<OfWarp, 1, Config::value_size>;
    static_assert(Config::format == PLAIN && Config::head_size == Config::value_size && OfWarp::tile_keys == MMA_DEPTH);

    static constexpr u32 OPERAND_BYTES = Panels<OfWarp::tile_keys>::bytes(Config::head_size),
                         WARP_BYTES = Config::stages * 2 * OPERAND_BYTES;
    static constexpr u32 QUERIES = WARPS * WARP_BYTES,
                         INBOX = QUERIES + Panels<Config::tile_rows>::bytes(Config::head_size),
                         DELIVERED = INBOX + Config::tile_rows * Result::BYTES;
    static_assert(DELIVERED + Barrier::BYTES == Config::shared_bytes
                  && Config::tile_rows * Result::BYTES <= WARP_BYTES);

    u32 shared, warp;

    // The grid is the cluster, by the packs of heads, by the sequences.
    static DEVICE u32 rank() { return blockIdx.x; }
    static DEVICE u32 members() { return gridDim.x; }
    static DEVICE i32 key_stride() { return members() * Config::tile_keys; }

    // The values follow.
    DEVICE u32 keys(u32 stage) const { return shared + warp * WARP_BYTES + stage * 2 * OPERAND_BYTES; }
    // A warp's results take the place of its stages.
    DEVICE Result result(u32 of_warp, u32 row) const { return {shared + of_warp * WARP_BYTES + row * Result::BYTES}; }
    // Rows go round the blocks.
    DEVICE Result inbox(u32 turn, u32 sender) const {
        return {shared + INBOX + (turn * members() + sender) * Result::BYTES};
    }
    DEVICE Barrier delivered() const { return {shared + DELIVERED}; }

    template <class Volatility> static DEVICE QueryTile own_tile(const Work& work) {
        using Of = Tiles<Config>;
        return Of::tile(work, {{0, work.queries}, listed_keys<Volatility>(work.pages, blockIdx.z)}, blockIdx.z,
                        blockIdx.y, 0);
    }

    // From a guess at the length and the pages, which nothing else uses. Half the threads take keys, and half values.
    static DEVICE void prefetch_first_steps(const Parameters& parameters) {
        const Work& work = parameters.work;
        const QueryTile tile = own_tile<Early>(work);
        const i32 first = tile.key_begin + rank() * Config::tile_keys + threadIdx.x % Config::tile_keys;
        i32 entries[Config::stages];
        UNROLL for (u32 step = 0; step < Config::stages; ++step)
            entries[step] = Finder::template look_up<Early>(work, tile, first + step * key_stride());
        UNROLL for (u32 step = 0; step < Config::stages; ++step) {
            const KeyPlace place = Finder::place(work, tile, first + step * key_stride(), entries[step]);
            const u32 head = Rows::key_head(work, tile);
            const u64 key = Rows::source(parameters, parameters.key, head, place).address(),
                      value = Rows::source(parameters, parameters.value, head, place).address();
            UNROLL for (u32 offset = 0; offset < 2 * Config::head_size; offset += Panels<Config::tile_keys>::LINE)
                if (place.is_live) prefetch_to_l2((threadIdx.x < Config::tile_keys ? key : value) + offset);
        }
        __syncwarp();
    }

    DEVICE void attend(const Parameters& parameters, const QueryTile& tile, Sums& sums) const {
        const Work& work = parameters.work;
        const Rows rows{lane_index()};
        Gatherer<Config, Config::threads>{threadIdx.x}.template copy_queries<Config::tile_rows>(
            parameters, tile, 0, shared + QUERIES);
        commit_copies();

        i32 key = tile.key_begin + rank() * Config::tile_keys + warp * OfWarp::tile_keys, loading = key;
        i32 entry = rows.look_up(work, tile, loading);
        u32 stage = 0;
        const auto load_step = [&] {
            if (loading < tile.key_end) {
                const KeyPlace place = rows.place(work, tile, loading, entry);
                const u32 head = Rows::key_head(work, tile);
                rows.template copy<Config::head_size>(
                    parameters, keys(stage), Rows::source(parameters, parameters.key, head, place));
                rows.template copy<Config::value_size>(
                    parameters, keys(stage) + OPERAND_BYTES, Rows::source(parameters, parameters.value, head, place));
                loading += key_stride();
                entry = rows.look_up(work, tile, loading);
            }
            commit_copies();
            stage = stage == Config::stages - 1 ? 0 : stage + 1;
        };
        NO_UNROLL for (u32 ahead = 0; ahead < Config::stages; ++ahead)
            load_step();
        wait_for_copies<Config::stages>();
        __syncthreads();

        const u32 queries = shared + QUERIES + Panels<Config::tile_rows>::lane_offset(0);
        NO_UNROLL for (; key < tile.key_end; key += key_stride()) {
            wait_for_copies<Config::stages - 1>();
            __syncwarp();
            sums.step(queries, keys(stage), keys(stage) + OPERAND_BYTES, work.log2_scale,
                      [&](auto& scores, u32) { Softmax<OfWarp>::mask(scores, work, tile, 0, key); });
            __syncwarp();
            load_step();
        }
    }

    DEVICE void merge(const Work& work, const QueryTile& tile, const Sums& sums) const {
        const auto softmax = sums.softmax[0].summed();
        UNROLL for (u32 half = 0; half < 2; ++half) {
            const Result own = result(warp, lane_row() + 8 * half);
            if (i32(lane_row() + 8 * half) >= tile.rows) continue;
            UNROLL for (u32 i = 2 * half; i < Config::value_size / 2; i += 4)
                store_shared(own.totals(value_col(i) + lane_col()), sums.totals[0][i], sums.totals[0][i + 1]);
            if (lane_col() == 0) store_shared(own.softmax(), softmax.largest[half], softmax.sum[half]);
        }
        __syncthreads();
        if (members() > 1) wait_for_cluster();

        constexpr u32 ROWS_AT_ONCE = Config::threads / Result::UNITS;
        const u32 col = threadIdx.x % Result::UNITS * 4;
        NO_UNROLL for (i32 row = threadIdx.x / Result::UNITS; row < tile.rows; row += ROWS_AT_ONCE) {
            const Merged merged =
                Result::template merged<WARPS>(WARPS, col, work.log2_scale, [&](u32 of) { return result(of, row); });
            if (members() == 1) merged.template store<Config>(work, tile, row, col);
            else inbox(row >> log2_members(), rank()).send(row & (members() - 1), delivered(), merged, col);
        }
        if (members() == 1 || i32(rank()) >= tile.rows) return;
        const u32 turns = (tile.rows - rank() + members() - 1) >> log2_members();
        if (threadIdx.x == 0) delivered().arrive_expecting(turns * members() * Result::SENT_BYTES);
        delivered().wait_for_cluster(0);
        NO_UNROLL for (u32 turn = threadIdx.x / Result::UNITS; turn < turns; turn += ROWS_AT_ONCE) {
            Result::template merged<LARGEST_CLUSTER>(members(), col, work.log2_scale, [&](u32 of) {
                return inbox(turn, of);
            }).template store<Config>(work, tile, turn * members() + rank(), col);
        }
    }

    static DEVICE u32 log2_members() { return 31 - __clz(members()); }
};

template <class Config> DEVICE void clustered_attention(const Parameters& parameters) {
    using Block = ClusteredAttention<Config>;
    const Block block{dynamic_shared_base(), warp_index()};
    if (block.members() > 1) {
        if (threadIdx.x == 0) block.delivered().init(1), publish_barriers();
        __syncwarp();
        arrive_at_cluster();
    }
    allow_next_kernel_if_small<64>();
    block.prefetch_first_steps(parameters);
    wait_for_previous_kernel();
    allow_next_kernel();
    const QueryTile tile = Block::template own_tile<Settled>(parameters.work);
    typename Block::Sums sums;
    block.attend(parameters, tile, sums);
    block.merge(parameters.work, tile, sums);
}
