// One warp's copies of one side's scales, or of its zero points, into a stage.
#pragma once
#include "common/ragged_copy.cuh"
#include "gemm/mixed_input/layout.cuh"

// What a warp is to load next.
struct StageRows {
    const SideView& view;
    i32 origin, live_rows, batch;
    u32 stage;
};

// `Layout` is an `EntryLayout`. Aligned entries are copied a word at a time, and others pass through registers.
template <class S, class Layout> struct EntryLoader {
    using Entry = typename Layout::Entry;
    static constexpr u32 PER_WORD = Layout::PER_WORD, WORDS = S::rows * Layout::ROW_WORDS,
                         TURNS = ceil_div(WORDS, WARP_SIZE);
    static constexpr bool IS_COPIED = is_present<Entry> && S::has_aligned_scales,
                          IS_READ = is_present<Entry> && !S::has_aligned_scales, ARE_ZERO_POINTS = is_same<Entry, u8>;

    u32 unaligned[larger(TURNS, 1u)][PER_WORD];

    DEVICE void read_unaligned(StageRows rows) {
        if constexpr (IS_READ)
            for_each_word(rows, [&](u32 turn, u32 row, u64 offset, i32 left) {
                const ScaleView& view = rows.view.scales;
                const u64 from = row_address(rows, row) + offset;
                const u64 step = ARE_ZERO_POINTS ? view.zero_points.col_bytes : view.entries.col_bytes;
                if (i32(row) >= rows.live_rows) left = 0;
                UNROLL for (u32 index = 0; index < PER_WORD; ++index)
                    unaligned[turn][index] = i32(index) < left ? bits_at(from + index * step) : 0;
            });
    }

    DEVICE void store_unaligned(u32 part) const {
        if constexpr (IS_READ) {
            UNROLL for (u32 turn = 0; turn < TURNS; ++turn) {
                u32 word = 0;
                UNROLL for (u32 index = 0; index < PER_WORD; ++index)
                    word |= unaligned[turn][index] << index * 8 * sizeof(Entry);
                if (turn * WARP_SIZE + lane_index() < WORDS) store_shared(word_address(part, turn), word);
            }
        }
    }

    // Dead rows repeat the entries of the last live one.
    template <bool IS_LAST> DEVICE void copy(StageRows rows, u32 part) const {
        constexpr bool MAY_BE_RAGGED = IS_LAST || Layout::SHARES_WORDS;
        if constexpr (IS_COPIED)
            for_each_word(rows, [&](u32 turn, u32 row, u64 offset, i32 left) {
                const u32 target = word_address(part, turn);
                const u64 entries = row_address(rows, smaller<i32>(row, rows.live_rows - 1));
                if (!MAY_BE_RAGGED || left >= i32(PER_WORD)) copy_word_async(target, entries + offset);
                else if (left <= 0) store_shared(target, 0u);
                else if (rows.view.scales_fill_words || entries != row_address(rows, rows.view.last_row - rows.origin))
                    copy_bytes_of_word_async(target, entries + offset, left * sizeof(Entry));
                else copy_through_registers<WORD_BYTES>(target, entries + offset, left * sizeof(Entry));
            });
    }

private:
    static DEVICE u32 bits_at(u64 address) {
        return sizeof(Entry) == 1 ? *global_pointer<u8>(address) : *global_pointer<u16>(address);
    }

    static DEVICE u64 row_address(StageRows rows, i32 row) {
        if constexpr (ARE_ZERO_POINTS)
            return byte_address(rows.view.scales.zero_points, rows.batch, rows.origin + row, 0);
        else return row_of_scales(rows.view.scales, rows.batch, rows.origin + row);
    }

    static DEVICE u32 word_address(u32 part, u32 turn) {
        return part + Layout::START + (turn * WARP_SIZE + lane_index()) * WORD_BYTES;
    }

    // Only E8M0 may come in words with gaps between them.
    static DEVICE u64 offset_of(const ScaleView& view, u32 index) {
        if constexpr (ARE_ZERO_POINTS) return index * (IS_COPIED ? 1 : view.zero_points.col_bytes);
        else if constexpr (sizeof(Entry) == 2) return index * (IS_COPIED ? sizeof(Entry) : view.entries.col_bytes);
        else return scale_offset(view, index);
    }

    // Visits this lane's words, with their row, their offset in it and the entries left from there on. That count is
    // not clamped to a word, since the assembler would then get its comparison with a word wrong.
    static DEVICE void for_each_word(StageRows rows, auto visit) {
        const u32 first = (Layout::first_word(rows.stage) + lane_index() % Layout::ROW_WORDS) * PER_WORD;
        const i32 left = rows.view.scale_count - first;
        const u64 offset = offset_of(rows.view.scales, first);
        UNROLL for (u32 turn = 0; turn < TURNS; ++turn) {
            const u32 word = turn * WARP_SIZE + lane_index();
            if (word < WORDS) visit(turn, word / Layout::ROW_WORDS, offset, left);
        }
    }
};
