// Solves Y (I + L) = B for a strictly lower triangular L of one chunk, by substitution over tiles of 8 by 8.
//
// Rows of Y are independent, so each warp keeps its 16 in registers. A series in powers of L would take fewer steps,
// but its terms grow as binomial coefficients when keys repeat, and then cancel.
#pragma once
#include "delta_net/record.cuh"
#include "ptx/small_copies.cuh"

DEVICE f32 as_tf32(f32 value) { return __uint_as_float(round_to_tf32(value)); }

// -L in shared memory. Each tile is column-major, which makes a lane's pair its operand B.
struct NegatedLower {
    static constexpr u32 TILE_BYTES = TILE * TILE * sizeof(f32), BYTES = CHUNK_TILES * CHUNK_TILES * TILE_BYTES;
    u32 address;

    DEVICE u32 tile(u32 row, u32 col) const { return address + (row * CHUNK_TILES + col) * TILE_BYTES; }

    // A lane gives two neighbours of a column. Tiles off the diagonal must be TF32, and entries on or above it are never read.
    DEVICE void store(u32 row, u32 col, f32 first, f32 second) const {
        store_shared(tile(row, col) + lane_index() * 8, first, second);
    }

    // Replaces the two diagonal tiles that this warp has stored with their inverses of I + L. A lane finds one column.
    DEVICE void invert_diagonal(u32 piece) const {
        const u32 index = 2 * piece + lane_index() / TILE % 2, own = lane_index() % TILE, at = tile(index, index);
        f32 column[TILE];
        UNROLL for (u32 row = 0; row < TILE; ++row)
            column[row] = row == own;
        __syncwarp();
        UNROLL for (u32 col = 0; col + 1 < TILE; ++col) {
            const float4 low = load_shared_f32x4(at + col * 32), high = load_shared_f32x4(at + col * 32 + 16);
            const f32 entries[TILE] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            UNROLL for (u32 row = col + 1; row < TILE; ++row)
                column[row] += entries[row] * column[col];
        }
        UNROLL for (f32& entry : column)
            entry = as_tf32(entry);
        __syncwarp();
        if (lane_index() < 2 * TILE) {
            store_shared(at + own * 32, float4{column[0], column[1], column[2], column[3]});
            store_shared(at + own * 32 + 16, float4{column[4], column[5], column[6], column[7]});
        }
    }
};

// A warp's rows of `COUNT` solutions, which are zero to the right of its `piece`. They are found from there leftwards.
template <u32 COUNT> struct Substitution {
    u32 solved[CHUNK_TILES][COUNT][4];

    // Turns a tile of each B, in accumulators, into that of Y. `done` tiles have come before.
    DEVICE void solve(f32 (&tiles)[COUNT][4], NegatedLower lower, u32 piece, u32 done) {
        const NegatedLower corner{lower.tile(2 * piece + 1, 2 * piece + 1) + lane_index() * 8};
        UNROLL for (u32 earlier = 0; earlier <= done; ++earlier) {
            const float2 pair = load_shared_f32x2(corner.tile(-earlier, -done));
            UNROLL for (u32 index = 0; index < COUNT; ++index) {
                f32(&sums)[4] = tiles[index];
                if (earlier == done) {
                    make_operand(solved[done][index], sums);
                    sums[0] = sums[1] = sums[2] = sums[3] = 0;
                }
                warp_mma<f32>(sums, solved[earlier][index], __float_as_uint(pair.x), __float_as_uint(pair.y));
            }
        }
        UNROLL for (u32 index = 0; index < COUNT; ++index)
            make_operand(solved[done][index], tiles[index]);
    }

private:
    // Both operands take the even columns as the first half of K, so no lanes need to exchange.
    static DEVICE void make_operand(u32 (&words)[4], const f32 (&sums)[4]) {
        UNROLL for (u32 i = 0; i < 4; ++i)
            words[i] = round_to_tf32(sums[i % 2 * 2 + i / 2]);
    }
};
