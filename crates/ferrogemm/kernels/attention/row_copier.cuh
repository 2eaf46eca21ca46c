// Fills panels with rows from anywhere, by `cp.async`. Eight lanes share a row, and each finds the address of one
// of the rows that they copy in turn.
//
// A line of E4M3 lands whole, where the first half of its 16-bit form belongs, and the warp that copied it widens it
// in place. Copies that scatter their chunks run at half the speed.
#pragma once
#include "attention/panels.cuh"
#include "ptx/convert.cuh"
#include "ptx/mma.cuh"
#include "ptx/pairs.cuh"

// A row's address, or else a mark on any address that is as readable.
struct RowSource {
    u64 bits;

    static DEVICE RowSource of(bool is_live, u64 address, u64 readable) { return {is_live ? address : readable | 1}; }
    DEVICE bool is_live() const { return (bits & 1) == 0; }
    DEVICE u64 address() const { return bits & ~1ull; }
};

// Two of a word's E4M3 values in a 16-bit type, which holds them exactly.
template <class Element> DEVICE u32 widen_pair(u32 word, u32 half) {
    u32 halves = unpack_e4m3_pair(half_of(word, half));
    if constexpr (is_same<Element, f16>) return halves;
    f32 first = to_f32(f16{half_of(halves, 0)}), second = to_f32(f16{half_of(halves, 1)});
    return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
}

template <class Element> struct Widening {
    DEVICE u32 operator()(u32 word, u32 half) const { return widen_pair<Element>(word, half); }
};

template <class Element> struct ScaledWidening {
    f32 scale;

    DEVICE u32 operator()(u32 word, u32 half) const {
        u32 halves = unpack_e4m3_pair(half_of(word, half));
        return pack_pair<Element>(to_f32(f16{half_of(halves, 0)}) * scale, to_f32(f16{half_of(halves, 1)}) * scale);
    }
};

template <u32 ROWS, u32 THREADS> struct RowCopier {
    using Target = Panels<ROWS>;
    static constexpr u32 MEMBERS = 8, PASS_ROWS = THREADS / MEMBERS, PASSES = ROWS / PASS_ROWS;
    static_assert(PASSES * PASS_ROWS == ROWS && PASSES <= MEMBERS);

    u32 thread;

    DEVICE u32 member() const { return thread % MEMBERS; }
    DEVICE u32 first_row() const { return thread / MEMBERS; }
    // The row whose source this thread must find.
    DEVICE u32 own_row() const { return first_row() + member() % PASSES * PASS_ROWS; }

    // Odd rows swap their halves, for the banks' sake.
    static DEVICE u32 narrow_offset(u32 row, u32 chunk) {
        return row * Target::LINE + (chunk ^ row % 2 * 4) * Target::CHUNK;
    }

    // Dead rows become zeros.
    template <u32 COLS, bool IS_FP8 = false> DEVICE void copy(u32 target, RowSource own, auto policy) const {
        constexpr u32 WIDENING = IS_FP8 ? 2 : 1, CHUNKS = COLS * 2 / WIDENING / Target::CHUNK;
        target += IS_FP8 ? narrow_offset(first_row(), member()) : Target::offset(first_row(), member());
        if constexpr (!is_same<decltype(policy), UsualPolicy>) target = kept(target);
        UNROLL for (u32 pass = 0; pass < PASSES; ++pass) {
            RowSource source{PASSES > 1 ? __shfl_sync(ALL_LANES, own.bits, pass, MEMBERS) : own.bits};
            u64 address = source.address() + member() * Target::CHUNK;
            UNROLL for (u32 chunk = 0; chunk < CHUNKS; chunk += MEMBERS) {
                u32 place = pass * PASS_ROWS * Target::LINE + chunk / MEMBERS * WIDENING * Target::PANEL_BYTES;
                if (chunk + MEMBERS <= CHUNKS || member() < CHUNKS - chunk)
                    copy_vector_unless_dead_async(
                        !source.is_live(), (target ^ pass * PASS_ROWS % 8 * Target::CHUNK) + place,
                        address + chunk * Target::CHUNK, policy);
            }
        }
    }

    // Once the warp's copies have landed. `converter` is given a row and its group of 128 columns, and gives what
    // widens half a word there. Loads run `AHEAD` chunks before stores.
    template <u32 COLS, u32 AHEAD> DEVICE void widen(u32 target, auto converter) const {
        constexpr u32 CHUNKS = COLS / Target::CHUNK, GROUPS = ceil_div(CHUNKS, MEMBERS), COUNT = GROUPS * PASSES;
        static_assert(PASS_ROWS % 8 == 0);
        // Four lanes fill every other chunk of a line. The next four take the next row, and so the other banks.
        u32 row = (thread >> 2 & 1) | (thread >> 3 & ~1), chunk = (thread & 3) | (thread >> 1 & 4);
        u32 source = target + narrow_offset(row, chunk);
        u32 first = target + Target::offset(row, 2 * chunk), second = first ^ Target::CHUNK;
        auto place = [](u32 index) {
            return index % PASSES * PASS_ROWS * Target::LINE + index / PASSES * 2 * Target::PANEL_BYTES;
        };
        auto is_own = [&](u32 index) {
            u32 before = index / PASSES * MEMBERS;
            return index < COUNT && (before + MEMBERS <= CHUNKS || chunk < CHUNKS - before);
        };
        int4 codes[COUNT];
        decltype(converter(0u, 0u)) pairs[COUNT];
        UNROLL for (u32 next = 0; next < COUNT + AHEAD; ++next) {
            if (is_own(next)) {
                codes[next] = load_shared_i32x4(source + place(next));
                pairs[next] = converter(row + next % PASSES * PASS_ROWS, next / PASSES);
            }
            __syncwarp();
            u32 index = next - AHEAD;
            if (next < AHEAD || !is_own(index)) continue;
            auto store = [&](u32 address, u32 a, u32 b) {
                store_shared(address + place(index), pairs[index](a, 0), pairs[index](a, 1), pairs[index](b, 0),
                             pairs[index](b, 1));
            };
            store(first, codes[index].x, codes[index].y);
            store(second, codes[index].z, codes[index].w);
        }
    }
};
