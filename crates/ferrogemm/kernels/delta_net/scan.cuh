// The sequential pass: a warpgroup keeps 64 rows of a state in its accumulators, and takes them through a segment's
// chunks by the formulas of `record.cuh`. Those are transposed here, so that every left operand comes from registers.
#pragma once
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

    template <class Element> DEVICE void store_transition(u64 address, u32 row) const {
        each_pair(row, first_col(), [&](u32 at, u32 row, u32 col) {
            const u32 panel = row / CHUNK * (SIZE / PANEL_COLS) + col / PANEL_COLS;
            const u32 within = swizzled<LINE_BYTES>(row % CHUNK * LINE_BYTES + col % PANEL_COLS * 2);
            *global_pointer<u32>(address + panel * PANEL_BYTES + within) = pack_pair<Element>(sums[at], sums[at + 1]);
        });
    }
};

// A number for each of a thread's accumulator columns of a chunk.
struct ColumnFactors {
    f32 values[CHUNK_PIECES][4];

    DEVICE explicit ColumnFactors(u32 address) {
        UNROLL for (u32 piece = 0; piece < CHUNK_PIECES; ++piece) {
            const float4 four =
                load_shared_f32x4(address + Record::factor_offset(piece * PIECE + lane_index() % 4 * 2));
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

// Each elementwise step runs under a product that does not need it.
template <class Config>
DEVICE void take_chunk(f32 (&state)[Config::SIZE / 2], const ScanStages<Config>& stages,
                       const TransposedPanel<Config>& panel, bool has_values) {
    using Element = typename Config::Element;
    using Products = ScanProducts<Config>;
    using ChunkOperand = RoundedRows<Element, CHUNK>;
    constexpr u32 HAS_RESULTS = !Config::SUMMARIZES;
    f32 sums[CHUNK / 2], results[CHUNK / 2];
    const RoundedRows<Element, Config::SIZE> rounded(state);
    stages.ring.wait_until_full();
    Products::project(sums, rounded, stages.keys());
    if constexpr (HAS_RESULTS) Products::project(results, rounded, stages.queries());

    u32 values[CHUNK_PIECES][4] = {};
    if (has_values) panel.load(values, stages.values());
    const ColumnFactors key_factors(stages.record() + Record::KEY_FACTORS);
    const f32 decay = load_shared_f32(stages.record() + Record::DECAY);
    UNROLL for (f32& sum : state)
        sum *= decay;
    pin(state);
    Products::template wait<HAS_RESULTS>(sums);
    f32 errors[CHUNK / 2];
    UNROLL for (u32 i = 0; i < CHUNK / 2; ++i)
        errors[i] = sums[i] * key_factors.of_sum(i) + to_f32(Element{u16(values[i / 8][i / 2 % 4] >> i % 2 * 16)});
    const ChunkOperand residuals(errors);
    f32 deltas[CHUNK / 2];
    Products::template mix<Writing>(deltas, residuals, stages.record(), false);

    if constexpr (HAS_RESULTS) {
        const ColumnFactors query_factors(stages.record() + Record::QUERY_FACTORS);
        Products::template wait<1>(results);
        UNROLL for (u32 i = 0; i < CHUNK / 2; ++i)
            results[i] *= query_factors.of_sum(i);
        Products::template mix<Reading>(results, residuals, stages.record(), true);
    }
    Products::template wait<HAS_RESULTS>(deltas);
    Products::update(state, ChunkOperand(deltas), stages.keys(), true);
    if constexpr (HAS_RESULTS) {
        Products::template wait<1>(results);
        panel.store(ChunkOperand(results).pieces, stages.values());
    }
    Products::template wait<0>(state);
}

template <class Config>
DEVICE void find_first_state(StatePart<Config::SIZE>& state, const Parameters& parameters, const ScanTask<Config>& task,
                             ScanStages<Config>& stages, u32 row) {
    constexpr u32 SIZE = Config::SIZE;
    const Segment& segment = task.segment;
    if (Config::SUMMARIZES ? segment.number == 0 : segment.count == 1) {
        state.load(state_of<SIZE, Config::STATE_VECTORS>(parameters.work.source, segment.sequence, task.head), row);
        if (Config::SUMMARIZES) state.store(task.summary(parameters, segment.count - 1).local(), row);
    } else if constexpr (Config::SUMMARIZES) {
        state.set_diagonal(task.finds_transition, row);
    } else {
        state.load(task.summary(parameters, segment.number == 0 ? segment.count - 1 : 0).local(), row);
        NO_UNROLL for (u32 number = 1; number < segment.number; ++number) {
            StatePart<SIZE> local, carried;
            const RoundedRows<typename Config::Element, SIZE> rounded(state.sums);
            local.load(task.summary(parameters, number).local(), row);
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
    NO_UNROLL for (u32 left = task.chunks(); left > 0; --left) {
        take_chunk(state.sums, stages, panel, !task.finds_transition);
        stages.ring.release();
        stages.ring.advance();
        __syncwarp();
    }
    if constexpr (Config::SUMMARIZES) {
        const auto summary = task.summary(parameters, task.segment.number);
        if (task.finds_transition) state.template store_transition<typename Config::Element>(summary.transition(), row);
        else state.store(summary.local(), row);
    } else if (task.segment.is_last()) {
        const PoolView& pool = parameters.work.target;
        state.store(state_of<Config::SIZE, Config::STATE_VECTORS>(pool, task.segment.sequence, task.head), row);
    }
}

template <class Config> DEVICE void scan(const Parameters& parameters) {
    constexpr u32 CONSUMER_WARPS = Config::GROUPS * WARPGROUP_WARPS;
    const ScanStages<Config> stages(dynamic_shared_base());
    if (threadIdx.x == 0) {
        stages.ring.init(ScanLoader<Config>::ARRIVALS, CONSUMER_WARPS);
        publish_barriers();
    }
    __syncthreads();
    wait_for_previous_kernel();
    allow_next_kernel();
    const ScanTask<Config> task(parameters);
    if (task.is_idle()) return;
    const u32 warp = warp_index();
    if (warp >= CONSUMER_WARPS) {
        if constexpr (Config::GROUPS > 1) lower_register_limit<56>();
        ScanLoader<Config>::run(parameters, task, stages);
    } else {
        if constexpr (Config::GROUPS > 1) raise_register_limit<224>();
        consume(parameters, task, stages, warp);
    }
}
