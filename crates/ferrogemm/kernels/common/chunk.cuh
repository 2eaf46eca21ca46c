// Runs of neighbouring elements, held packed in registers, and their way to and from global memory.
#pragma once
#include "common/strided.cuh"
#include "ptx/convert.cuh"

template <class T, u32 COUNT> struct Chunk {
    static constexpr u32 PER_WORD = 4 / sizeof(T), BITS = 8 * sizeof(T), WORDS = COUNT / PER_WORD;
    u32 words[WORDS] = {};

    DEVICE T operator[](u32 index) const {
        if constexpr (is_same<T, f32>) return __uint_as_float(words[index]);
        else return T{decltype(T::bits)(words[index / PER_WORD] >> index % PER_WORD * BITS)};
    }

    // The element must still be zero.
    DEVICE void set(u32 index, T value) {
        if constexpr (is_same<T, f32>) words[index] = __float_as_uint(value);
        else words[index / PER_WORD] |= u32(value.bits) << index % PER_WORD * BITS;
    }

    // Rounds the FP32 values `value(0)` to `value(COUNT - 1)`.
    template <class F> DEVICE static Chunk rounded(F value) {
        Chunk chunk;
        UNROLL for (u32 word = 0; word < WORDS; ++word) {
            const u32 at = word * PER_WORD;
            if constexpr (is_same<T, f32>) chunk.set(at, value(at));
            else if constexpr (sizeof(T) == 2) chunk.words[word] = pack_pair<T>(value(at), value(at + 1));
            else
                chunk.words[word] =
                    pack_e4m3_pair(value(at), value(at + 1)) | u32(pack_e4m3_pair(value(at + 2), value(at + 3))) << 16;
        }
        return chunk;
    }
};

// One matrix in global memory. Outside it, loads give zeros and stores do nothing.
//
// VECTORS promises that columns are contiguous, and that each chunk is aligned to its size, or to
// 16 bytes, and lies wholly inside or outside the matrix.
template <class T, bool VECTORS = false> struct GlobalMatrix {
    u64 address, row_bytes, col_bytes;
    u32 rows, cols;

    DEVICE static GlobalMatrix of(const Strided& stack, u32 batch, u32 rows, u32 cols) {
        return {byte_address(stack, batch, 0, 0), stack.row_bytes, stack.col_bytes, rows, cols};
    }

    DEVICE GlobalMatrix transposed() const { return {address, col_bytes, row_bytes, cols, rows}; }
    DEVICE bool contains(u32 row, u32 col) const { return row < rows && col < cols; }

    DEVICE T& at(u32 row, u32 col) const {
        const u64 offset = row * row_bytes + col * (VECTORS ? sizeof(T) : col_bytes);
        return *reinterpret_cast<T*>(static_cast<u8*>(__cvta_global_to_generic(address)) + offset);
    }

    template <u32 COUNT> DEVICE Chunk<T, COUNT> load(u32 row, u32 col) const {
        Chunk<T, COUNT> chunk;
        if constexpr (VECTORS) {
            using Access = Vector<COUNT>;
            UNROLL for (u32 part = 0; part < chunk.WORDS / Access::WORDS; ++part) {
                Access vector = {};
                if (contains(row, col)) vector = reinterpret_cast<const Access*>(&at(row, col))[part];
                UNROLL for (u32 word = 0; word < Access::WORDS; ++word)
                    chunk.words[part * Access::WORDS + word] = vector.words[word];
            }
        } else {
            const i32 inside = cols_from(row, col);
            UNROLL for (i32 index = 0; index < i32(COUNT); ++index)
                if (index < inside) chunk.set(index, at(row, col + index));
        }
        return chunk;
    }

    template <u32 COUNT> DEVICE void store(u32 row, u32 col, const Chunk<T, COUNT>& chunk) const {
        if constexpr (VECTORS) {
            using Access = Vector<COUNT>;
            UNROLL for (u32 part = 0; part < chunk.WORDS / Access::WORDS; ++part) {
                Access vector;
                UNROLL for (u32 word = 0; word < Access::WORDS; ++word)
                    vector.words[word] = chunk.words[part * Access::WORDS + word];
                if (contains(row, col)) reinterpret_cast<Access*>(&at(row, col))[part] = vector;
            }
        } else {
            const i32 inside = cols_from(row, col);
            UNROLL for (i32 index = 0; index < i32(COUNT); ++index)
                if (index < inside) at(row, col + index) = chunk[index];
        }
    }

private:
    DEVICE i32 cols_from(u32 row, u32 col) const { return row < rows ? i32(cols - col) : 0; }

    template <u32 COUNT> struct alignas(COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) : 16) Vector {
        static constexpr u32 WORDS = COUNT * sizeof(T) < 16 ? COUNT * sizeof(T) / 4 : 4;
        u32 words[WORDS];
    };
};
