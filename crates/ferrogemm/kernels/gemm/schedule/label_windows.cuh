// The schedule of labelled rows whose groups are padded to 128 or 256. A turn is one such window of rows by one
// block of weights, so it reads no labels but its own, and no launch comes first. Any labels give right results,
// but each run in a window takes its own tiles.
#pragma once
#include "gemm/schedule/row_groups.cuh"

template <class Config> struct LabelWindowSchedule : RowGroupSchedule<Config> {
    using Base = RowGroupSchedule<Config>;
    using Label = typename Config::Label;
    static constexpr u32 WINDOW = Config::window_rows, WORDS = WINDOW / WARP_SIZE;
    // What a cluster takes of the caller's rows and columns.
    static constexpr u32 TOKENS = Config::is_swapped ? ClusterTile<Config>::COLS : ClusterTile<Config>::ROWS,
                         WEIGHTS = Config::is_swapped ? ClusterTile<Config>::ROWS : ClusterTile<Config>::COLS;

    // A window's labels, 32 to a word.
    struct Window {
        Label labels[WORDS];

        DEVICE void read(const RowGroupsView& all, u32 window) {
            UNROLL for (u32 word = 0; word < WORDS; ++word)
                labels[word] = read_label<Label>(all, window * WINDOW + word * WARP_SIZE + lane_index());
        }

        // Calls `visit(group, start, end)` for each run among the first `len` rows.
        DEVICE void for_each_run(const RowGroupsView& all, u32 len, auto visit) const {
            i32 groups[WORDS];
            UNROLL for (u32 word = 0; word < WORDS; ++word)
                groups[word] = group_of_label(all, labels[word]);
            NO_UNROLL for (u32 start = 0, end; start < len; start = end) {
                i32 group = 0;
                UNROLL for (u32 word = 0; word < WORDS; ++word)
                    group += word * WARP_SIZE + lane_index() == start ? groups[word] : 0;
                group = from_lane(group, start % WARP_SIZE);
                end = len;
                UNROLL for (u32 word = 0; word < WORDS; ++word) {
                    const u32 row = word * WARP_SIZE + lane_index();
                    if (row > start && groups[word] != group) end = smaller(end, row);
                }
                end = __reduce_min_sync(ALL_LANES, end);
                visit(group, start, end);
            }
        }
    };

    // Neighbouring windows that start with one label. Turns go down a band before they move right, so that those
    // which read the same weights run together. Every window of a band finds the same one.
    struct Band {
        static constexpr u32 REACH = WARP_SIZE / 2;
        u32 top, height;

        DEVICE Band(const RowGroupsView& labels, u32 window, u32 windows, u32 highest) {
            // The lane before the middle has the window itself.
            const u32 other = window + lane_index() - (REACH - 1);
            const i32 group = group_of_label(labels, read_label<Label>(labels, other * WINDOW));
            const u32 differs = __ballot_sync(ALL_LANES, other >= windows | group != from_lane(group, REACH - 1));
            u32 above = __clz(differs << (REACH + 1) | 1u << REACH), below = __ffs(differs >> REACH | 1u << REACH) - 1;
            // A longer group is cut at fixed places, since its ends may be out of sight.
            if (above + 1 + below >= highest) {
                above = smaller(above, window % highest);
                below = smaller(below, highest - 1 - window % highest);
            }
            top = window - above;
            height = above + 1 + below;
        }
    };

    // Up to the last one whose first row is live. Engines size their buffers for the worst routing.
    static DEVICE u32 busy_windows(const RowGroupsView& labels, u32 windows) {
        constexpr u32 IN_FLIGHT = 4;
        u32 busy = 0;
        NO_UNROLL for (i32 end = windows; end > 0 && busy == 0; end -= IN_FLIGHT * WARP_SIZE) {
            auto window = [&](u32 word) { return larger<i32>(end - 1 - word * WARP_SIZE - lane_index(), 0); };
            Label firsts[IN_FLIGHT];
            UNROLL for (u32 word = 0; word < IN_FLIGHT; ++word)
                firsts[word] = read_label<Label>(labels, window(word) * WINDOW);
            UNROLL for (u32 word = 0; word < IN_FLIGHT; ++word)
                if (group_of_label(labels, firsts[word]) < labels.count) busy = larger<u32>(busy, window(word) + 1);
            busy = __reduce_max_sync(ALL_LANES, busy);
        }
        return busy;
    }

    static DEVICE void for_each_tile(const Parameters& parameters, auto emit, auto& turns) {
        const RowGroupsView& labels = parameters.groups;
        const Extents& all = parameters.extents;
        const u32 weights = Config::is_swapped ? all.rows : all.cols, across = ceil_div(weights, WEIGHTS);
        wait_for_previous_kernel();
        const u32 windows = ceil_div<u32>(labels.rows, WINDOW), busy = busy_windows(labels, windows);
        // Each of the other windows is most likely dead, and takes one turn for all weights.
        const u32 busy_turns = busy * across, all_turns = busy_turns + windows - busy;
        NO_UNROLL for (; turns.tile < all_turns; turns.advance()) {
            const bool is_busy = turns.tile < busy_turns;
            u32 down = is_busy ? turns.tile / across : turns.tile - busy_turns + busy, first_col = 0, end_col = weights;
            // Most often the band is this window alone, so its labels are read at once.
            Window window;
            window.read(labels, down);
            bool is_alone = false;
            if (is_busy) {
                const Band band(labels, down, busy, smaller(all.band_height, Band::REACH));
                const u32 in_band = turns.tile - band.top * across, right = quotient(in_band, band.height);
                first_col = right * WEIGHTS;
                end_col = smaller(first_col + WEIGHTS, weights);
                down = band.top + in_band - right * band.height;
                is_alone = band.height == 1;
                if (!is_alone) window.read(labels, down);
            }

            const u32 first = down * WINDOW;
            window.for_each_run(labels, smaller(labels.rows - first, WINDOW), [&](i32 group, u32 start, u32 end) {
                if (group == labels.count) {
                    const u32 zeros_end = first + smaller(round_up(start, labels.zeros_alignment), end);
                    const u32 own_first = first + start + blockIdx.x % Config::cluster_size;
                    if (own_first < zeros_end)
                        Base::write_zeros(parameters, 0, own_first, zeros_end, Config::cluster_size, first_col,
                                          end_col - first_col);
                    return;
                }
                Tile run = Base::region(all, group, 0, first + start, end - start);
                run.spans_group = is_alone && end - start <= TOKENS;
                NO_UNROLL for (u32 row = 0, col = first_col; col < end_col;) {
                    emit(ClusterTile<Config>::part_at(
                        run, Config::is_swapped ? col : row, Config::is_swapped ? row : col));
                    row += TOKENS;
                    if (row >= end - start) row = 0, col += WEIGHTS;
                }
            });
        }
        turns.finish(all_turns);
    }

    static DEVICE void fill_padding(const Parameters&) {}
};
