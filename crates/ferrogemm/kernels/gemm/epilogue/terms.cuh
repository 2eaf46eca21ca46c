// From a sum of products to the value that is stored: times alpha, plus bias, plus C, in that order.
#pragma once
#include "common/strided.cuh"
#include "common/fragment.cuh"
#include "ptx/convert.cuh"

template <class Config>
constexpr bool HAS_TERMS = is_present<typename Config::Bias> || is_present<typename Config::Addend>;

// `row` and `col` count from the tile's corner, and must be live.
template <class Config>
DEVICE f32 add_terms(const Parameters& parameters, const Tile& tile, u32 row, u32 col, f32 value) {
    row += tile.row;
    col += tile.col;
    if constexpr (is_present<typename Config::Bias>)
        value = __fadd_rn(value, to_f32(element<typename Config::Bias>(parameters.bias, tile.out_batch, row, col)));
    if constexpr (is_present<typename Config::Addend>)
        value = __fadd_rn(value, to_f32(element<typename Config::Addend>(parameters.c, tile.out_batch, row, col)));
    return value;
}

DEVICE bool is_live(const Tile& tile, u32 row, u32 col) { return i32(row) < tile.rows && i32(col) < tile.cols; }

// Finishes and stores a thread's four values of the 8 columns from `first_col`, in any strides.
template <class Config>
DEVICE void store_group(const Parameters& parameters, const Tile& tile, u32 warp_row, u32 first_col, float4 sums) {
    using Output = typename Config::Output;
    u32 row = warp_row + lane_row(), col = first_col + lane_col();
    f32 values[] = {sums.x, sums.y, sums.z, sums.w};
    UNROLL for (u32 i = 0; i < 4; ++i) {
        values[i] = __fmul_rn(values[i], parameters.alpha);
        if (HAS_TERMS<Config> && is_live(tile, row + value_row(i), col + value_col(i)))
            values[i] = add_terms<Config>(parameters, tile, row + value_row(i), col + value_col(i), values[i]);
    }
    const Strided& out = parameters.out;
    u64 corner = byte_address(out, tile.out_batch, tile.row + row, tile.col + col);
    if constexpr (sizeof(Output) == 2 && !Config::is_swapped) {
        // Neighbours go as one word where they can.
        if (out.col_bytes == 2 && (u32(out.address | out.batch_bytes | out.row_bytes) | 2 * tile.cols) % 4 == 0) {
            UNROLL for (u32 i = 0; i < 4; i += 2)
                if (is_live(tile, row + value_row(i), col))
                    *global_pointer<u32>(corner + value_row(i) * out.row_bytes) =
                        pack_pair<Output>(values[i], values[i + 1]);
            return;
        }
    }
    UNROLL for (u32 i = 0; i < 4; ++i)
        if (is_live(tile, row + value_row(i), col + value_col(i)))
            *global_pointer<Output>(corner + value_row(i) * out.row_bytes + value_col(i) * out.col_bytes) =
                round_to<Output>(values[i]);
}
