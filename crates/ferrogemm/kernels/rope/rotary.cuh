// Which values of a head turn, with which others and by which angles.
#pragma once
#include "common/chunk.cuh"

constexpr u32 CHUNK = 8;

template <class Config, class Part> struct Rotary {
    static constexpr u32 SIZE = Part::ROTARY_SIZE, HALF = larger(SIZE / 2, 1u);
    static constexpr u32 FIRST = Config::ROTATES_LAST ? Part::SIZE - SIZE : 0;
    static constexpr u32 DISTANCE = Config::INTERLEAVED ? 1 : HALF, NOWHERE = 1u << 30;
    template <class T> using Matrix = GlobalMatrix<T, Config::VECTORS>;

    DEVICE static constexpr bool meets(u32 begin, u32 end) { return SIZE > 0 && begin < FIRST + SIZE && end > FIRST; }

    // These take a chunk's column and an index in it. With VECTORS, no chunk straddles the border of a half.
    DEVICE static u32 place(u32 col, u32 index) { return col + (Config::VECTORS ? 0 : index) - FIRST; }
    DEVICE static bool contains(u32 col, u32 index) { return SIZE > 0 && place(col, index) < 2 * HALF; }

    DEVICE static bool is_second(u32 col, u32 index) {
        return Config::INTERLEAVED ? (index + FIRST) % 2 : place(col, index) >= HALF;
    }

    // The other value of each pair, or zero. Loading it again, from L1, serves every size, which a shuffle would not.
    template <class T>
    DEVICE static Chunk<T, CHUNK> partners(const Matrix<T>& matrix, u32 row, u32 col, const Chunk<T, CHUNK>& own) {
        if constexpr (Config::VECTORS && Config::INTERLEAVED)
            return spread<T>([&](u32 index) { return contains(col, 0) ? own[index ^ 1] : T{}; });
        else
            return gather(matrix, row, col, [&](u32 index) {
                return is_second(col, index) ? col + index - DISTANCE : col + index + DISTANCE;
            });
    }

    // Each value's cosine, or with a `start` of HALF its sine.
    template <class T> DEVICE static Chunk<T, CHUNK> angles(const Matrix<T>& table, u32 row, u32 col, u32 start) {
        const auto angle = [&](u32 index) {
            return start + (Config::INTERLEAVED ? (col + index - FIRST) / 2 : (col + index - FIRST) % HALF);
        };
        if constexpr (Config::VECTORS && Config::INTERLEAVED) {
            const auto of_pairs = table.template load<CHUNK / 2>(row, contains(col, 0) ? angle(0) : NOWHERE);
            return spread<T>([&](u32 index) { return of_pairs[index / 2]; });
        } else {
            return gather(table, row, col, angle);
        }
    }

private:
    template <class T, class F> DEVICE static Chunk<T, CHUNK> spread(F value) {
        Chunk<T, CHUNK> chunk;
        UNROLL for (u32 index = 0; index < CHUNK; ++index)
            chunk.set(index, value(index));
        return chunk;
    }

    template <class T, class F>
    DEVICE static Chunk<T, CHUNK> gather(const Matrix<T>& matrix, u32 row, u32 col, F source) {
        if constexpr (Config::VECTORS) return matrix.template load<CHUNK>(row, contains(col, 0) ? source(0) : NOWHERE);
        else
            return spread<T>([&](u32 index) {
                T value = {};
                if (contains(col, index) && row < matrix.rows) value = matrix.at(row, source(index));
                return value;
            });
    }
};
