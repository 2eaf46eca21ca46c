// Copies one side's codes and scales into the stages. All threads of the block take part.
#pragma once
#include "mixed/layout.cuh"

template <class K, class S> struct SideLoader {
    using Layout = SideLayout<K, S>;
    using Scale = typename S::Scale;
    static constexpr u32 LANES = Layout::ROW_BYTES / VECTOR_BYTES, ROW_STEP = K::threads / LANES;
    static_assert(ROW_STEP % OCTET == 0, "all of a thread's rows have one twist");

    const SideView& view;
    Layout layout;
    i32 origin, live_rows, batch, k_first;
    // This thread's next vector in its first row, and the way to its next row.
    u64 source, row_step_bytes;

    DEVICE SideLoader(const SideView& view, Layout layout, i32 origin, i32 live_rows, i32 batch, i32 k_first)
        : view(view), layout(layout), origin(origin), live_rows(live_rows), batch(batch), k_first(k_first) {
        source = byte_address(view.values, batch, origin + threadIdx.x / LANES, 0) + byte_in_row(0);
        row_step_bytes = ROW_STEP * view.values.row_bytes;
        // Or the compiler derives each row's address anew in every stage.
        asm("" : "+l"(row_step_bytes));
    }

    // Starts each row's first line and scales on their way to L2. That is safe while the previous
    // kernel still runs, since L2 is coherent.
    DEVICE void prefetch(i32 k_count) const {
        static_assert(S::rows == K::threads);
        if (i32(threadIdx.x) >= live_rows || k_count == 0) return;
        const u32 row = origin + threadIdx.x, first = k_first * Layout::ROW_BYTES;
        UNROLL for (u32 byte = 0; byte < 128; byte += 64)
            if (first + byte < view.row_bytes) prefetch_to_l2(byte_address(view.values, batch, row, 0) + first + byte);
        prefetch_to_l2(row_of_scales(view.scales, batch, row) + scale_offset(view.scales, k_first * STAGE_K / S::k_per_scale));
    }

    // The tile's `step`th stage, where steps come in order. The flags promise that the stage lies
    // within K, after which there are zeros, and that all rows are live.
    template <bool WHOLE_K, bool WHOLE_ROWS> DEVICE void load_values(u32 step, u32 slot) {
        const u32 first_row = threadIdx.x / LANES;
        const u32 target = layout.values(slot) + Layout::offset(first_row, threadIdx.x % LANES * VECTOR_BYTES);
        const u32 live_bytes = smaller(view.row_bytes - smaller(byte_in_row(step), view.row_bytes), VECTOR_BYTES);
        u64 from = source;
        UNROLL for (u32 down = 0; down < S::rows; down += ROW_STEP, from += row_step_bytes) {
            if (!WHOLE_ROWS && i32(first_row + down) >= live_rows) continue;
            if constexpr (WHOLE_K) copy_whole_vector_async(target + down * Layout::ROW_BYTES, from);
            else copy_vector_async(target + down * Layout::ROW_BYTES, from, live_bytes);
        }
        source += Layout::ROW_BYTES;
    }

    DEVICE void load_scales(u32 step) const {
        if constexpr (is_present<Scale>)
            if (step % Layout::STAGES_PER_VECTOR == 0) load_scale_vectors(step);
    }

private:
    DEVICE u32 byte_in_row(u32 step) const { return (k_first + step) * Layout::ROW_BYTES + threadIdx.x % LANES * VECTOR_BYTES; }

    DEVICE void load_scale_vectors(u32 step) const {
        constexpr u32 PER_WORD = 4 / sizeof(Scale), ROWS_AT_ONCE = K::threads / VECTOR_WORDS;
        const u32 place = threadIdx.x % VECTOR_WORDS, stage = k_first + step;
        const u32 first = (Layout::SHARES_WORDS ? (stage + place) / 4 : stage * Layout::SCALE_WORDS + place) * PER_WORD;
        const u32 live_scales = clamp<i32>(view.scale_count - first, 0, PER_WORD);
        const u64 offset = scale_offset(view.scales, first);
        UNROLL for (u32 down = 0; down < S::rows; down += ROWS_AT_ONCE) {
            const u32 row = threadIdx.x / VECTOR_WORDS + down;
            if (S::rows % ROWS_AT_ONCE != 0 && row >= S::rows) break;
            const u32 target = layout.scales(step) + row * VECTOR_BYTES + place * 4;
            const u32 live = i32(row) < live_rows ? live_scales : 0;
            const u64 from = row_of_scales(view.scales, batch, origin + row) + offset;
            if constexpr (S::has_aligned_scales) {
                copy_part_of_word_async(target, from, live * sizeof(Scale));
            } else {
                u32 word = 0;
                UNROLL for (u32 byte = 0; byte < 4; ++byte)
                    if (byte < live) word |= *global_pointer<u8>(from + byte * view.scales.entries.col_bytes) << byte * 8;
                store_shared(target, word);
            }
        }
    }
};
