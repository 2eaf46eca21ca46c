// The sequential pass: a warpgroup keeps 64 rows of a state in its accumulators, and takes them through a segment's
// chunks by the formulas of `record.cuh`. Those are transposed here, so that every left operand comes from registers.
#pragma once
#include "common/quad.cuh"
#include "delta_net/scan_loader.cuh"
#include "delta_net/scan_products.cuh"
#include "ptx/dependent_launch.cuh"

// A thread's part of the state, in the layout of accumulators.
template <u32 SIZE> struct StatePart {
    f32 sums[SIZE / 2];

    static DEVICE u32 first_col() { return lane_index() % 4 * 2; }

    // Here and below, `row` is the upper one of the thread's two.
    static DEVICE void each_pair(u32 row, u32 col, auto visit) {
        UNROLL for (u32 pair = 0; pair < SIZE / 4; ++pair)
            visit(2 * pair, row + pair % 2 * 8, col + pair / 2 * 8);
    }

    // Starts at the thread's first pair, which makes the places of the others constants.
    template <bool VECTORS> static DEVICE auto own_part(GlobalMatrix<f32, VECTORS> matrix, u32 row) {
        matrix.address += row * matrix.row_bytes + first_col() * matrix.col_bytes;
        return matrix;
    }

    template <bool VECTORS> DEVICE void load(const GlobalMatrix<f32, VECTORS>& matrix, u32 row) {
        const auto own = own_part(matrix, row);
        each_pair(0, 0, [&](u32 at, u32 row, u32 col) {
            const auto pair = own.template load<2>(row, col);
            sums[at] = pair[0], sums[at + 1] = pair[1];
        });
    }

    template <bool VECTORS> DEVICE void store(const GlobalMatrix<f32, VECTORS>& matrix, u32 row) const {
        const auto own = own_part(matrix, row);
        each_pair(0, 0, [&](u32 at, u32 row, u32 col) {
            own.store(row, col, Chunk<f32, 2>::rounded([&](u32 i) { return sums[at + i]; }));
        });
    }

    DEVICE void set_diagonal(f32 value, u32 row) {
        each_pair(row, first_col(), [&](u32 at, u32 row, u32 col) {
            sums[at] = row == col ? value : 0, sums[at + 1] = row == col + 1 ? value : 0;
        });
    }

    static DEVICE float4& local_vector(u64 local, u32 row, u32 index) {
        return global_pointer<float4>(
            local + row / PIECE * PIECE * SIZE * sizeof(f32) + lane_index() * sizeof(float4))[index * WARP_SIZE];
    }

    DEVICE void load_local(u64 local, u32 row) {
        UNROLL for (u32 at = 0; at < SIZE / 2; at += 4) {
            const float4 four = local_vector(local, row, at / 4);
            sums[at] = four.x, sums[at + 1] = four.y, sums[at + 2] = four.z, sums[at + 3] = four.w;
        }
    }

    DEVICE void store_local(u64 local, u32 row) const {
        UNROLL for (u32 at = 0; at < SIZE / 2; at += 4)
            local_vector(local, row, at / 4) = {sums[at], sums[at + 1], sums[at + 2], sums[at + 3]};
    }

    // A quad trades pairs, so that each lane stores a tile's whole row.
    template <class Element> DEVICE void store_transition(u64 address, u32 upper_row) const {
        UNROLL for (u32 index = 0; index < 2 * SIZE / (QUAD * TILE); ++index) {
            const u32 half = index % 2, first_tile = index / 2 * QUAD;
            u32 words[QUAD];
            UNROLL for (u32 tile = 0; tile < QUAD; ++tile) {
                const f32* pair = sums + (first_tile + tile) * 4 + 2 * half;
                words[tile] = pack_pair<Element>(pair[0], pair[1]);
            }
            transpose_quad(words, lane_index());
            const u32 row = upper_row + half * TILE, col = (first_tile + lane_index() % QUAD) * TILE;
            const u32 panel = row / CHUNK * (SIZE / PANEL_COLS) + col / PANEL_COLS;
            const u32 within = swizzled<LINE_BYTES>(row % CHUNK * LINE_BYTES + col % PANEL_COLS * 2);
            *global_pointer<uint4>(address + panel * PANEL_BYTES + within) = {words[0], words[1], words[2], words[3]};
        }
    }
};

// A number for each of a thread's accumulator columns of a chunk.
struct ColumnFactors {
    f32 values[CHUNK_PIECES][4];

    DEVICE void load(u32 address) {
        UNROLL for (u32 piece = 0; piece < CHUNK_PIECES; ++piece) {
            const float4 four = load_shared_f32x4(address + Factors::offset(piece * PIECE + lane_index() % 4 * 2));
            values[piece][0] = four.x, values[piece][1] = four.y, values[piece][2] = four.z, values[piece][3] = four.w;
        }
    }

    DEVICE f32 of_sum(u32 index) const { return values[index / 8][index / 4 % 2 * 2 + index % 2]; }
};

// A warp's 16 columns of a panel of values or results, which are rows to it.
template <class Config> struct TransposedPanel {
    using Element = typename Config::Element;
    u32 panel_offset, first_col;
    FragmentReader<Side::A, PIECE, false> reader;

    DEVICE explicit TransposedPanel(u32 warp)
        : panel_offset(warp / WARPGROUP_WARPS * PANEL_BYTES), first_col(warp % WARPGROUP_WARPS * PIECE),
          reader(first_col) {}

    DEVICE void load(u32 (&pieces)[CHUNK_PIECES][4], u32 panels) const {
        UNROLL for (u32 piece = 0; piece < CHUNK_PIECES; ++piece)
            reader.read(pieces[piece], panels + panel_offset, 0, piece);
    }

    DEVICE void store(const u32 (&pieces)[CHUNK_PIECES][4], u32 panels) const {
        UNROLL for (u32 piece = 0; piece < CHUNK_PIECES; ++piece) {
            const u32 lines = panels + panel_offset + piece * PIECE * LINE_BYTES;
            if constexpr (Config::IS_HOPPER) {
                store_matrices_transposed(lines + reader.offset, pieces[piece]);
            } else {
                UNROLL for (u32 i = 0; i < 8; ++i) {
                    const u32 token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2,
                              col = first_col + i / 2 % 2 * 8 + lane_index() / 4;
                    store_shared_u16(lines + swizzled<LINE_BYTES>(token * LINE_BYTES + col * 2),
                                     pieces[piece][i / 2] >> i % 2 * 16);
                }
            }
        }
    }
};

// What a thread needs of a chunk besides its products' operands. Reads of shared memory queue behind the warp's wgmmas,
// so these are made before the chunk's first.
template <class Config> struct ChunkInputs {
    u32 values[CHUNK_PIECES][4] = {};
    ColumnFactors key_factors = {};
    f32 decay = 0;

    DEVICE void load(const ScanStages<Config>& stages, const TransposedPanel<Config>& panel, bool has_values) {
        stages.ring.wait_until_full();
        decay = load_shared_f32(stages.factors() + Factors::DECAY);
        if (has_values) panel.load(values, stages.values());
        key_factors.load(stages.factors() + Factors::OF_KEYS);
    }

    // The index is that of an accumulator.
    DEVICE f32 value(u32 index) const {
        return to_f32(typename Config::Element{u16(values[index / 8][index / 2 % 4] >> index % 2 * 16)});
    }
};

// Each elementwise step runs under a product that does not need it. That into the state is left in flight.
template <class Config>
DEVICE void take_chunk(f32 (&state)[Config::SIZE / 2],
                       const RoundedRows<typename Config::Element, Config::SIZE>& rounded,
                       const ChunkInputs<Config>& inputs, const ScanStages<Config>& stages,
                       const TransposedPanel<Config>& panel) {
    using Products = ScanProducts<Config>;
    using ChunkOperand = RoundedRows<typename Config::Element, CHUNK>;
    constexpr u32 HAS_RESULTS = !Config::SUMMARIZES;
    f32 sums[CHUNK / 2] = {}, results[CHUNK / 2] = {};
    ColumnFactors query_factors;
    Products::project(sums, rounded, stages.keys());
    if constexpr (HAS_RESULTS) {
        Products::project(results, rounded, stages.queries());
        query_factors.load(stages.factors() + Factors::OF_QUERIES);
    }
    // The branch keeps the assembler from putting these between the first two wgmmas.
    if (__any_sync(ALL_LANES, inputs.decay != 1)) UNROLL
        for (u32 i = 0; i < Config::SIZE / 2; ++i) state[i] *= inputs.decay;
    pin(state);
    Products::template wait<HAS_RESULTS>(sums);
    UNROLL for (u32 i = 0; i < CHUNK / 2; ++i)
        sums[i] = sums[i] * inputs.key_factors.of_sum(i) + inputs.value(i);
    const ChunkOperand residuals(sums);
    f32 deltas[CHUNK / 2] = {};
    Products::mix(deltas, residuals, Matrix::Writing, stages.band(0), false);

    if constexpr (HAS_RESULTS) {
        Products::template wait<1>(results);
        UNROLL for (u32 i = 0; i < CHUNK / 2; ++i)
            results[i] *= query_factors.of_sum(i);
        Products::mix(results, residuals, Matrix::Reading, stages.band(0), true);
    }
    Products::template wait<HAS_RESULTS>(deltas);
    Products::update(state, ChunkOperand(deltas), stages.keys(), true);
    if constexpr (HAS_RESULTS) {
        Products::template wait<1>(results);
        panel.store(ChunkOperand(results).pieces, stages.values());
    }
}

template <class Config>
DEVICE void find_first_state(StatePart<Config::SIZE>& state, const Parameters& parameters, const ScanTask<Config>& task,
                             ScanStages<Config>& stages, u32 row) {
    constexpr u32 SIZE = Config::SIZE;
    const Segment& segment = task.segment;
    if (Config::SUMMARIZES ? segment.number == 0 : segment.count == 1) {
        state.load(state_of<SIZE, Config::STATE_VECTORS>(parameters.work.source, segment.sequence, task.head), row);
        if (Config::SUMMARIZES) state.store_local(task.summary(parameters, segment.count - 1).local(), row);
    } else if constexpr (Config::SUMMARIZES) {
        state.set_diagonal(task.finds_transition, row);
    } else {
        state.load_local(task.summary(parameters, segment.number == 0 ? segment.count - 1 : 0).local(), row);
        NO_UNROLL for (u32 number = 1; number < segment.number; ++number) {
            StatePart<SIZE> local, carried{};
            const RoundedRows<typename Config::Element, SIZE> rounded(state.sums);
            local.load_local(task.summary(parameters, number).local(), row);
            stages.ring.wait_until_full();
            ScanProducts<Config>::update(carried.sums, rounded, stages.keys(), false);
            ScanProducts<Config>::template wait<0>(carried.sums);
            stages.ring.release();
            stages.ring.advance();
            UNROLL for (u32 i = 0; i < SIZE / 2; ++i)
                state.sums[i] = carried.sums[i] + local.sums[i];
            __syncwarp();
        }
    }
}

template <class Config>
DEVICE void consume(const Parameters& parameters, const ScanTask<Config>& task, ScanStages<Config> stages, u32 warp) {
    const u32 row = task.first_row + warp * PIECE + lane_index() / 4;
    const TransposedPanel<Config> panel(warp);
    StatePart<Config::SIZE> state;
    find_first_state(state, parameters, task, stages, row);
    ScanProducts<Config>::adopt(state.sums);
    RoundedRows<typename Config::Element, Config::SIZE> rounded(state.sums);
    ChunkInputs<Config> inputs;
    if (task.chunks() > 0) inputs.load(stages, panel, !task.finds_transition);
    NO_UNROLL for (u32 left = task.chunks(); left > 0; --left) {
        take_chunk(state.sums, rounded, inputs, stages, panel);
        const auto taken = stages.ring;
        stages.ring.advance();
        // The portable path may have only one stage.
        static_assert(!Config::IS_HOPPER || Config::STAGES > 1);
        if constexpr (!Config::IS_HOPPER) taken.release();
        if (left > 1) inputs.load(stages, panel, !task.finds_transition);
        ScanProducts<Config>::template wait<0>(state.sums);
        rounded = decltype(rounded)(state.sums);
        if constexpr (Config::IS_HOPPER) taken.release();
        __syncwarp();
    }
    if constexpr (Config::SUMMARIZES) {
        const auto summary = task.summary(parameters, task.segment.number);
        if (task.finds_transition) state.template store_transition<typename Config::Element>(summary.transition(), row);
        else state.store_local(summary.local(), row);
    } else if (task.segment.is_last()) {
        const PoolView& pool = parameters.work.target;
        state.store(state_of<Config::SIZE, Config::STATE_VECTORS>(pool, task.segment.sequence, task.head), row);
    }
}

template <class Config> DEVICE void scan_as_block(const Parameters& parameters, u32 block) {
    constexpr u32 CONSUMER_WARPS = Config::GROUPS * WARPGROUP_WARPS;
    constexpr bool TRADES_REGISTERS = Config::GROUPS > 1 || Config::OVERLAPS;
    const ScanStages<Config> stages(dynamic_shared_base());
    if (threadIdx.x == 0) {
        stages.ring.init(ScanLoader<Config>::ARRIVALS, CONSUMER_WARPS);
        publish_barriers();
    }
    if constexpr (Config::IS_HOPPER) {
        stages.zero_above_diagonals();
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();
    allow_next_kernel();
    const ScanTask<Config> task(parameters, block);
    if (task.is_idle()) return;
    const u32 warp = warp_index();
    if (warp >= CONSUMER_WARPS) {
        if constexpr (TRADES_REGISTERS) lower_register_limit<Config::OVERLAPS ? 56 : 40>();
        ScanLoader<Config>::run(parameters, task, stages, warp - CONSUMER_WARPS);
    } else {
        if constexpr (TRADES_REGISTERS) raise_register_limit<232>();
        consume(parameters, task, stages, warp);
    }
}

template <class Config> DEVICE void scan(const Parameters& parameters) {
    scan_as_block<Config>(parameters, blockIdx.x);
}
