// One warp's copies of one side's codes, scales and zero points into its stages.
#pragma once
#include "gemm/mixed_input/entry_loader.cuh"

// The warp takes every `STEP`th stage, in order.
template <class S, u32 STEP> struct SideLoader {
    using Layout = SideLayout<S>;
    using Scale = typename S::Scale;
    static constexpr u32 LANES = Layout::ROW_BYTES / VECTOR_BYTES, ROW_STEP = WARP_SIZE / LANES;

    const SideView& view;
    i32 origin, live_rows, batch;
    u32 stage, lane_offset;
    // This lane's next vector in its first row, and the way to its next row.
    u64 source, row_step_bytes;
    EntryLoader<S, typename Layout::Scales> scales;
    EntryLoader<S, typename Layout::ZeroPoints> zero_points;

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
    DEVICE void read_unaligned_scales() { scales.read_unaligned(rows()), zero_points.read_unaligned(rows()); }

    DEVICE void load(u32 part) {
        if (stage < view.row_bytes / Layout::ROW_BYTES) {
            copy_whole_values(part);
            copy_entries<false>(part);
        } else {
            copy_last_values(part);
            copy_entries<true>(part);
        }
        scales.store_unaligned(part), zero_points.store_unaligned(part);
        stage += STEP;
        source += STEP * Layout::ROW_BYTES;
    }

private:
    DEVICE u32 byte_in_row() const { return stage * Layout::ROW_BYTES + lane_index() % LANES * VECTOR_BYTES; }

    DEVICE StageRows rows() const { return {view, origin, live_rows, batch, stage}; }

    template <bool IS_LAST> DEVICE void copy_entries(u32 part) const {
        scales.template copy<IS_LAST>(rows(), part), zero_points.template copy<IS_LAST>(rows(), part);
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
};
