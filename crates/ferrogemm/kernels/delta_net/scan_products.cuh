// Products of a warpgroup's 64 rows in registers with operands in shared memory: by wgmma, or else warp by warp, in
// which case each is complete at once.
#pragma once
#include "delta_net/record.cuh"

// Accumulators as the operand A of a later product.
template <class Element, u32 COLS> struct RoundedRows {
    u32 pieces[COLS / PIECE][4];

    DEVICE explicit RoundedRows(const f32 (&sums)[COLS / 2]) {
        UNROLL for (u32 word = 0; word < COLS / 4; ++word)
            pieces[word / 4][word % 4] = pack_pair<Element>(sums[2 * word], sums[2 * word + 1]);
        // Or the rounding may sink to between the products, and hold them up.
        UNROLL for (auto& words : pieces)
            pin(words);
    }
};

template <class Config> struct ScanProducts {
    using Element = typename Config::Element;
    static constexpr u32 SIZE = Config::SIZE;
    template <u32 COLS> using Rows = RoundedRows<Element, COLS>;

    // Returns once all but the last `PENDING` products are complete, among them that into `sums`.
    template <u32 PENDING, u32 COUNT> static DEVICE void wait(f32 (&sums)[COUNT]) {
        if constexpr (Config::IS_HOPPER) {
            wgmma_wait<PENDING>();
            pin(sums);
        }
    }

    // sums = state tokens^T, for a chunk's keys or queries.
    static DEVICE void project(f32 (&sums)[CHUNK / 2], const Rows<SIZE>& state, u32 panels) {
        begin(sums, false);
        UNROLL for (u32 step = 0; step < SIZE / PIECE; ++step)
            add_k_major(sums, state.pieces[step], panels, step / MMAS_PER_LINE * CHUNK, step % MMAS_PER_LINE, step > 0);
        end();
    }

    // sums (+)= rows Matrix^T. Each band of the triangle takes only the columns that it reaches.
    template <class Matrix>
    static DEVICE void mix(f32 (&sums)[CHUNK / 2], const Rows<CHUNK>& rows, u32 record, bool accumulates) {
        begin(sums, accumulates);
        UNROLL for (u32 step = 0; step < CHUNK_PIECES; ++step) {
            const Band band = Matrix::band(step);
            UNROLL for (u32 piece = step; piece < CHUNK_PIECES; ++piece)
                add_k_major(reinterpret_cast<f32(&)[8]>(sums[8 * piece]), rows.pieces[step], record,
                            band.line + (piece - step) * PIECE, band.k_step, accumulates || step > 0);
        }
        end();
    }

    // state (+)= rows keys, for as many chunks of keys as `rows` is wide.
    template <u32 COLS>
    static DEVICE void update(f32 (&state)[SIZE / 2], const Rows<COLS>& rows, u32 keys, bool accumulates) {
        constexpr u32 PANELS = SIZE / PANEL_COLS;
        begin(state, accumulates);
        UNROLL for (u32 step = 0; step < COLS / PIECE; ++step) {
            const u32 panels = keys + step / CHUNK_PIECES * PANELS * PANEL_BYTES, k_step = step % CHUNK_PIECES;
            if constexpr (Config::IS_HOPPER) {
                const u64 descriptor = MmaOperand<false>(keys).descriptor((panels - keys) / LINE_BYTES, k_step);
                Config::mma_mn_major(state, rows.pieces[step], descriptor, accumulates || step > 0);
            } else {
                const FragmentReader<Side::B, PANEL_COLS, false> reader(0);
                UNROLL for (u32 piece = 0; piece < SIZE / PIECE; ++piece) {
                    u32 words[4];
                    reader.read(words, panels + piece / reader.PIECES * PANEL_BYTES, piece % reader.PIECES, k_step);
                    warp_mma<Element>(&state[piece * 8], rows.pieces[step], words[0], words[1]);
                    warp_mma<Element>(&state[piece * 8 + 4], rows.pieces[step], words[2], words[3]);
                }
            }
        }
        end();
    }

private:
    template <u32 COUNT> static DEVICE void begin(f32 (&sums)[COUNT], bool accumulates) {
        if constexpr (Config::IS_HOPPER) {
            if (accumulates) pin(sums);
            wgmma_fence();
        } else {
            UNROLL for (f32& sum : sums)
                sum = accumulates ? sum : 0;
        }
    }

    static DEVICE void end() {
        if constexpr (Config::IS_HOPPER) wgmma_commit();
    }

    template <u32 COUNT>
    static DEVICE void add_k_major(f32 (&sums)[COUNT], const u32 (&a)[4], u32 b, u32 line, u32 k_step,
                                   bool accumulates) {
        if constexpr (Config::IS_HOPPER)
            Config::mma_k_major(sums, a, MmaOperand<true>(b).descriptor(line, k_step), accumulates);
        else multiply_by_shared<Element, 2 * COUNT>(sums, a, b + line * LINE_BYTES, k_step);
    }
};
