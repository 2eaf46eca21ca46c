// One warp's copies of one side's codes and scales into its stages.
#pragma once
#include "common/ragged_copy.cuh"
#include "gemm/mixed_input/layout.cuh"

// The warp takes every `STEP`th stage, in order.
template <class S, u32 STEP> struct SideLoader {
    using Layout = SideLayout<S>;
    using Scale = typename S::Scale;
    static constexpr u32 LANES = Layout::ROW_BYTES / VECTOR_BYTES, ROW_STEP = WARP_SIZE / LANES;
    static constexpr u32 WORDS = S::rows * Layout::SCALE_WORDS, WORD_TURNS = ceil_div(WORDS, WARP_SIZE);

    const SideView& view;
    i32 origin, live_rows, batch;
    u32 stage, lane_offset;
    // This lane's next vector in its first row, and the way to its next row.
    u64 source, row_step_bytes;
    u32 scale_bytes[larger(WORD_TURNS, 1u)][WORD_BYTES];

    DEVICE SideLoader(const SideView& view, i32 origin, i32 live_rows, i32 batch, u32 stage)
        : view(view), origin(origin), live_rows(smaller<i32>(live_rows, S::rows)), batch(batch), stage(stage) {
        source = byte_address(view.values, batch, origin + lane_index() / LANES, 0) + byte_in_row();
        lane_offset = kept(Layout::offset(lane_index() / LANES, lane_index() % LANES * VECTOR_BYTES));
        row_step_bytes = ROW_STEP * view.values.row_bytes;
        // Or the compiler derives each row's address anew in every stage.
        asm("" : "+l"(row_step_bytes));
    }

    // Starts the first stage on its way to L2. That is safe while the previous kernel still runs,
    // since L2 is coherent.
    DEVICE void prefetch() const {
        constexpr u32 FETCHED_BYTES = 64;
        const u32 first = stage * Layout::ROW_BYTES;
        UNROLL for (u32 down = 0; down < S::rows; down += WARP_SIZE) {
            const u32 row = down + lane_index();
            if (i32(row) >= live_rows) continue;
            UNROLL for (u32 byte = 0; byte < Layout::ROW_BYTES; byte += FETCHED_BYTES)
                if (first + byte < view.row_bytes)
                    prefetch_to_l2(byte_address(view.values, batch, origin + row, 0) + first + byte);
            // Warps that take turns along K share their sectors of scales.
            if (is_present<Scale> && threadIdx.x / WARP_SIZE % STEP == 0)
                prefetch_to_l2(row_of_scales(view.scales, batch, origin + row)
                               + scale_offset(view.scales, stage * STAGE_K / S::k_per_scale));
        }
    }

    // No copy can take unaligned scales, so they pass through registers. This comes well before
    // `load`, which would otherwise wait for them.
    DEVICE void read_unaligned_scales() {
        if constexpr (!S::has_aligned_scales)
            for_each_scale_word([&](u32 turn, u32 row, u64 offset, i32 left) {
                const u64 from = scales_of(row) + offset;
                if (i32(row) >= live_rows) left = 0;
                UNROLL for (u32 byte = 0; byte < WORD_BYTES; ++byte)
                    scale_bytes[turn][byte] =
                        i32(byte) < left ? *global_pointer<u8>(from + byte * view.scales.entries.col_bytes) : 0;
            });
    }

    DEVICE void load(u32 part) {
        if (stage < view.row_bytes / Layout::ROW_BYTES) {
            copy_whole_values(part);
            copy_scales<Layout::SHARES_WORDS>(part);
        } else {
            copy_last_values(part);
            copy_scales<true>(part);
        }
        if constexpr (!S::has_aligned_scales)
            for_each_scale_word([&](u32 turn, u32, u64, i32) {
                const u32* bytes = scale_bytes[turn];
                store_shared(scale_word(part, turn), bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24);
            });
        stage += STEP;
        source += STEP * Layout::ROW_BYTES;
    }

private:
    static constexpr u32 PER_WORD = WORD_BYTES / sizeof(Scale);

    DEVICE u32 byte_in_row() const { return stage * Layout::ROW_BYTES + lane_index() % LANES * VECTOR_BYTES; }

    DEVICE u64 scales_of(i32 row) const { return row_of_scales(view.scales, batch, origin + row); }

    static DEVICE u32 scale_word(u32 part, u32 turn) {
        return part + Layout::SCALES + (turn * WARP_SIZE + lane_index()) * WORD_BYTES;
    }

    DEVICE void copy_whole_values(u32 part) const {
        const i32 rows_left = live_rows - lane_index() / LANES;
        u64 from = source;
        UNROLL for (u32 down = 0; down < S::rows; down += ROW_STEP, from += row_step_bytes)
            if (i32(down) < rows_left) copy_whole_vector_async(part + lane_offset + down * Layout::ROW_BYTES, from);
    }

    // Zeros follow the end of K. Only in the matrix's last row can a vector reach past the tensor.
    DEVICE void copy_last_values(u32 part) const {
        const u32 live_bytes = smaller(view.row_bytes - smaller(byte_in_row(), view.row_bytes), VECTOR_BYTES);
        const i32 safe_rows = live_bytes % VECTOR_BYTES == 0 ? live_rows : smaller(live_rows, view.last_row - origin);
        // A copy of no bytes still names an address.
        u64 from = live_bytes > 0 ? source : view.values.address, step = live_bytes > 0 ? row_step_bytes : 0;
        u32 target = part + lane_offset;
        i32 row = lane_index() / LANES;
        NO_UNROLL for (; row < safe_rows; row += ROW_STEP, target += ROW_STEP * Layout::ROW_BYTES, from += step)
            copy_vector_async(target, from, live_bytes);
        if (row < live_rows) copy_through_registers<VECTOR_BYTES>(target, from, live_bytes);
    }

    // Dead rows repeat the scales of the last live one.
    template <bool MAY_BE_RAGGED> DEVICE void copy_scales(u32 part) const {
        if constexpr (is_present<Scale> && S::has_aligned_scales)
            for_each_scale_word([&](u32 turn, u32 row, u64 offset, i32 left) {
                const u32 target = scale_word(part, turn);
                const u64 scales = scales_of(smaller<i32>(row, live_rows - 1));
                if (!MAY_BE_RAGGED || left >= i32(PER_WORD)) copy_word_async(target, scales + offset);
                else if (left <= 0) store_shared(target, 0u);
                else if (view.scales_fill_words || scales != scales_of(view.last_row - origin))
                    copy_bytes_of_word_async(target, scales + offset, left);
                else copy_through_registers<WORD_BYTES>(target, scales + offset, left);
            });
    }

    // Visits this lane's words, with their row, their offset in it and the scales left from there on. That count is
    // not clamped to a word, since the assembler would then get its comparison with a word wrong.
    DEVICE void for_each_scale_word(auto visit) const {
        const u32 first =
            (Layout::SHARES_WORDS ? stage / PER_WORD : stage * Layout::SCALE_WORDS + lane_index() % Layout::SCALE_WORDS)
            * PER_WORD;
        const i32 left = view.scale_count - first;
        const u64 offset = scale_offset(view.scales, first);
        UNROLL for (u32 turn = 0; turn < WORD_TURNS; ++turn) {
            const u32 word = turn * WARP_SIZE + lane_index();
            if (word < WORDS) visit(turn, word / Layout::SCALE_WORDS, offset, left);
        }
    }
};
