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

    // Makes loaded values the accumulators of a loop. Without the addition, the assembler moves them back to where they
    // were loaded in every turn. Without the wait, it takes them to be in flight, and adds one of its own to the loop.
    static DEVICE void adopt(f32 (&state)[SIZE / 2]) {
        if constexpr (Config::IS_HOPPER) {
            UNROLL for (u32 i = 0; i < SIZE / 2; ++i)
                state[i] = __fadd_rn(state[i], 0.0f);
            begin(state, true);
            end();
            wgmma_wait<0>();
        }
    }

    // sums = state tokens^T, for a chunk's keys or queries.
    static DEVICE void project(f32 (&sums)[CHUNK / 2], const Rows<SIZE>& state, u32 panels) {
        begin(sums, false);
        UNROLL for (u32 step = 0; step < SIZE / PIECE; ++step) {
            const u32 line = step / MMAS_PER_LINE * CHUNK, k_step = step % MMAS_PER_LINE;
            if constexpr (Config::IS_HOPPER)
                Config::mma_k_major(sums, state.pieces[step], MmaOperand<true>(panels).descriptor(line, k_step),
                                    step > 0);
            else multiply_by_shared<Element, CHUNK>(sums, state.pieces[step], panels + line * LINE_BYTES, k_step);
        }
        end();
    }

    // sums (+)= rows matrix^T. A narrower wgmma would take as long, so only the portable path skips the zeros.
    static DEVICE void mix(f32 (&sums)[CHUNK / 2], const Rows<CHUNK>& rows, Matrix matrix, u32 bands,
                           bool accumulates) {
        begin(sums, accumulates);
        UNROLL for (u32 band = 0; band < CHUNK_PIECES; ++band) {
            const u32 offset = band * Bands::BAND_BYTES + Bands::within(matrix, 0, 0);
            if constexpr (Config::IS_HOPPER) {
                // Without a swizzle, a descriptor gives the steps between tiles along K, and then along N.
                constexpr u64 STEPS = u64(Bands::ROW_BYTES >> 4) << 32 | Bands::TILE_BYTES >> 4 << 16;
                const u64 descriptor = STEPS | (MmaOperand<true>(bands).encoded_address + (offset >> 4));
                Config::mma_k_major(sums, rows.pieces[band], descriptor, accumulates || band > 0);
            } else {
                const u32 own = lane_index() / 16 * Bands::ROW_BYTES + lane_index() % 16 * VECTOR_BYTES;
                UNROLL for (u32 piece = band; piece < CHUNK_PIECES; ++piece) {
                    u32 words[4];
                    load_matrices(words, bands + own + offset + 2 * piece * Bands::ROW_BYTES);
                    multiply_piece<Element>(&sums[piece * 8], rows.pieces[band], words);
                }
            }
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
                    multiply_piece<Element>(&state[piece * 8], rows.pieces[step], words);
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
            UNROLL for (u32 i = 0; i < COUNT; ++i)
                sums[i] = accumulates ? sums[i] : 0;
        }
    }

    static DEVICE void end() {
        if constexpr (Config::IS_HOPPER) wgmma_commit();
    }
};
