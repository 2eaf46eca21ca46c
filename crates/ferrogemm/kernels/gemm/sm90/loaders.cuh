// The producer warp that issues TMA loads.
#pragma once
#include "common/strided.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tma.cuh"
#include "gemm/sm90/stages.cuh"

// Rows that need more of the shorter boxes take the whole box.
constexpr i32 MOST_PIECES = 3;

// One operand's part of a tile. When a pair shares it, each block multicasts half of every box to both. A
// gated operand has one box of gates, and one of ups from `up_distance` lines further on. A stage takes `DEPTH`
// lines along K, of `LINE` bytes each.
template <class Config, u32 EXTENT, u32 LINE, u32 DEPTH, bool K_MAJOR, bool SHARED, bool GROUPED, bool GATED = false>
struct OperandBoxes {
    static constexpr bool HAS_4_BITS = LINE * DEPTH < LINE_BYTES * Config::slices;
    static constexpr u32 LINE_ELEMENTS = HAS_4_BITS ? LINE : LINE / sizeof(typename Config::Input);
    static constexpr u32 BOXES = GATED ? 2 : K_MAJOR ? 1 : EXTENT / LINE_ELEMENTS;
    static constexpr u32 LINES_PER_BOX = EXTENT / BOXES;
    static constexpr u32 MAPS_TO_EDGE_MAP = 2;
    // A tall tile takes a short group's rows in as many of the shorter boxes as cover them.
    static constexpr i32 PIECE_LINES = Config::piece_lines;
    static constexpr bool IN_PIECES = GROUPED && PIECE_LINES > 0;

    const TensorMap* map;
    i32 origin, batch, up_distance = 0;
    u64 policy;
    bool is_dead = false;
    i32 pieces = 1;

    DEVICE OperandBoxes(const TensorMap* map, const OperandHints& hints, i32 origin, i32 batch)
        : map(map), origin(origin), batch(hints.has_batch ? batch : 0), policy(l2_policy(hints.is_read_once)) {}

    // Takes the shorter box, or none, where that covers the `live` lines. Returns the bytes of a
    // stage that this spares, in both blocks of a pair.
    DEVICE u32 trim(const OperandHints& hints, i32 live) {
        if (BOXES > 1 || !K_MAJOR || hints.box_lines == 0) return 0;
        if constexpr (IN_PIECES) {
            const i32 needed = ceil_div<u32>(live, PIECE_LINES), spared = hints.box_lines - needed * PIECE_LINES;
            const bool is_short = needed <= MOST_PIECES && spared > 0;
            pieces = is_short ? needed : 1;
            is_dead = live == 0;
            map += is_short * MAPS_TO_EDGE_MAP;
            return is_short ? spared * LINE * DEPTH : 0;
        }
        auto lines_for = [&](i32 live) {
            return live > hints.edge_lines ? hints.box_lines : live > 0 ? hints.edge_lines : 0;
        };
        const i32 first = lines_for(live), second = SHARED ? lines_for(live - hints.box_lines) : hints.box_lines;
        const i32 own = SHARED && cluster_rank() == 1 ? second : first;
        is_dead = own == 0;
        // A choice between two pointers into the parameters can send NVRTC 13.0 into an endless loop.
        map += (own < hints.box_lines) * MAPS_TO_EDGE_MAP;
        return (2 * hints.box_lines - first - second) * LINE * DEPTH;
    }

    DEVICE void for_each(i32 k_stage, auto visit) const {
        if (is_dead) return;
        UNROLL for (u32 deep = 0; deep < DEPTH; ++deep)
            for_each_at((k_stage * DEPTH + deep) * LINE_ELEMENTS,
                        [&](Corner at, u32 offset) { visit(at, deep * EXTENT * LINE + offset); });
    }

    DEVICE void for_each_at(i32 k, auto visit) const {
        const i32 line = SHARED ? cluster_rank() * (LINES_PER_BOX / 2) : 0;
        UNROLL for (u32 box = 0; box < BOXES; ++box) {
            Corner at =
                K_MAJOR ? Corner{k, origin + line, batch} : Corner{origin + i32(box * LINE_ELEMENTS), k + line, batch};
            if (GATED && box == 1) at.y += up_distance;
            visit(at, (box * LINES_PER_BOX + line) * LINE);
        }
        if (IN_PIECES && pieces > 1) {
            UNROLL for (i32 piece = 1; piece < MOST_PIECES; ++piece)
                if (piece < pieces) visit(Corner{k, origin + piece * PIECE_LINES, batch}, piece * PIECE_LINES * LINE);
        }
    }

    DEVICE void load(i32 k_stage, u32 address, Barrier full) const {
        for_each(k_stage, [&](Corner at, u32 offset) {
            if constexpr (SHARED) tma_load_multicast(address + offset, map, at, full, policy);
            else tma_load(address + offset, map, at, full, policy);
        });
    }

    DEVICE void prefetch(const Tile& tile, i32 stages) const {
        NO_UNROLL for (i32 stage = 0; stage < smaller(stages, tile.k_count); ++stage)
            for_each(tile.k_first + stage, [&](Corner at, u32) { tma_prefetch(map, at, policy); });
    }
};

// All tiles use the maps among the parameters, unless the schedule has its own.
template <class Schedule> struct OperandMaps {
    DEVICE MapPair of(const Parameters& parameters, const Tile&) { return {&parameters.a_map, &parameters.b_map}; }
};
template <class Schedule>
    requires requires { typename Schedule::OperandMaps; }
struct OperandMaps<Schedule> : Schedule::OperandMaps {};

// Sums that TMA adds to the output would wait for memory. So each of a tile's last stages brings 32 rows into L2.
template <class Config> DEVICE void prefetch_output(const Parameters& parameters, const Tile& tile, i32 stages_left) {
    constexpr i32 BOX_ROWS = 16, BOX_COLS = Config::chunk_row_bytes / sizeof(f32);
    if (stages_left >= ceil_div(tile.rows, 2 * BOX_ROWS)) return;
    UNROLL for (i32 box = 0; box < 2 * Config::tile_cols / BOX_COLS; ++box) {
        const Corner at{tile.col + box / 2 * BOX_COLS, tile.row + (2 * stages_left + box % 2) * BOX_ROWS,
                        tile.out_batch};
        tma_prefetch(&parameters.out_map, at, l2_policy(false));
    }
}

template <class Config, class Pipeline>
DEVICE void load_operands(const Parameters& parameters, TileQueue tiles, Pipeline stages) {
    // A Blackwell pair keeps half of B in each block, where a Hopper pair sends all of it to both.
    constexpr bool WHOLE_B = Pipeline::B_PARTS == 1;
    using Schedule = typename Config::template Schedule<Config>;
    constexpr bool A_IS_GROUPED = Schedule::HAS_RAGGED_ROWS && !Config::is_swapped,
                   B_IS_GROUPED = Schedule::HAS_RAGGED_ROWS && Config::is_swapped;
    OperandMaps<Schedule> all_maps;
    bool is_first = true;
    for (; tiles.wait(); tiles.pop()) {
        Tile tile = tiles.front();
        MapPair maps = all_maps.of(parameters, tile);
        OperandBoxes<Config, Config::tile_rows, Config::a_line_bytes, 1, Config::a_is_k_major, Config::shares_a,
                     A_IS_GROUPED>
            a(maps.a, parameters.a, tile.row, tile.a_batch);
        OperandBoxes<Config, Config::tile_cols / Pipeline::B_PARTS, Config::b_line_bytes, Config::b_lines,
                     Config::b_is_k_major, Config::shares_b && WHOLE_B, B_IS_GROUPED, Config::is_gated && WHOLE_B>
            b(maps.b, parameters.b, tile.col, tile.b_batch);
        if constexpr (Schedule::HAS_RAGGED_ROWS)
            if (!tile.spans_group) (Config::is_swapped ? a.policy : b.policy) = l2_policy(false);
        if constexpr (Config::is_gated) {
            b.origin = parameters.gating.first_gate + tile.col / 2;
            b.up_distance = parameters.gating.first_up - parameters.gating.first_gate;
        }
        if constexpr (!WHOLE_B) b.origin += cluster_rank() * (Config::is_gated ? b.up_distance : Config::tile_cols / 2);
        const u32 a_spared = a.trim(parameters.a, tile.rows), b_spared = b.trim(parameters.b, tile.cols),
                  stage_bytes = parameters.stage_bytes - a_spared - b_spared;
        if constexpr (Config::feeds_tokens) (Config::is_swapped ? b.is_dead : a.is_dead) = true;
        if (is_first) {
            // L2 is coherent, so it can be filled while the previous kernel still runs.
            if (parameters.a.prefetch_stages + parameters.b.prefetch_stages > 0 && elect_one()) {
                a.prefetch(tile, parameters.a.prefetch_stages);
                b.prefetch(tile, parameters.b.prefetch_stages);
            }
            wait_for_previous_kernel();
            is_first = false;
        }
        const i32 k_end = tile.k_first + tile.k_count;
        if constexpr (Config::draws_tickets)
            if (tile.k_count < parameters.tickets.lead_stages && elect_one()) stages.tile_wanted().arrive();
        NO_UNROLL for (i32 k = tile.k_first; k < k_end; ++k, stages.advance()) {
            stages.wait_until_empty();
            // TMA must not overtake the warps' own reads of the weights that were here.
            if constexpr (decltype(a)::HAS_4_BITS || decltype(b)::HAS_4_BITS) fence_async_proxy();
            if (elect_one()) {
                if constexpr (Config::draws_tickets)
                    if (k_end - k == parameters.tickets.lead_stages) stages.tile_wanted().arrive();
                if constexpr (Config::is_compact)
                    if (k_end - k == parameters.next_kernel_lead) allow_next_kernel();
                if constexpr (Config::b_line_bytes < LINE_BYTES) {
                    // The weights go first, and are restated while the tokens arrive.
                    const u32 b_bytes = parameters.b.box_lines * Config::b_line_bytes - b_spared;
                    stages.landing_barrier().arrive_expecting(b_bytes);
                    b.load(k, stages.b(), stages.landing_barrier());
                    stages.full_barrier().arrive_expecting(stage_bytes - b_bytes);
                    a.load(k, stages.a(), stages.full_barrier());
                } else {
                    stages.full_barrier().arrive_expecting(stage_bytes);
                    a.load(k, stages.a(), stages.full_barrier());
                    b.load(k, stages.b(), stages.full_barrier());
                }
                if constexpr (Config::prefetches_output) prefetch_output<Config>(parameters, tile, k_end - 1 - k);
            }
            __syncwarp();
        }
    }
    // Any earlier, and the next kernel's prefetches would compete with this one's loads.
    allow_next_kernel();
    // The other block of a pair signals this one's barriers to the end, so this one must stay.
    if constexpr (Pipeline::SHARERS > 1) {
        NO_UNROLL for (u32 stage = 0; stage < Config::stages; ++stage, stages.advance())
            stages.wait_until_empty();
    }
}
