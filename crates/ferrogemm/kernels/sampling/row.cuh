// A row of scores, which is read in groups of 64 neighbouring tokens. A quad holds a group.
#pragma once
#include "common/chunk.cuh"
#include "common/quad.cuh"
#include "ptx/pairs.cuh"
#include "sampling/keys.cuh"

constexpr u32 GROUP = Config::GROUP, THREADS = Config::THREADS, WARPS = THREADS / WARP_SIZE;
// Of one warp.
constexpr u32 QUADS = WARP_SIZE / QUAD;
static_assert(GROUP == 2 * WARP_SIZE);

using Score = Config::Score;

template <class T> DEVICE u32 larger_scores(u32 word, u32 other) {
    if constexpr (is_same<T, f32>) return __float_as_uint(fmaxf(__uint_as_float(word), __uint_as_float(other)));
    else return larger_pair<T>(word, other);
}

// A lane's quarter of a group. Whatever lies past the row is NaN or minus infinity.
struct Quarter {
    static constexpr u32 COUNT = GROUP / QUAD, PER_CHUNK = 16 / sizeof(Score);
    Chunk<Score, COUNT> scores;

    static DEVICE u32 token(u32 group, u32 index) {
        return group * GROUP + (index / PER_CHUNK * QUAD + threadIdx.x % QUAD) * PER_CHUNK + index % PER_CHUNK;
    }

    DEVICE f32 operator[](u32 index) const { return to_f32(scores[index]); }

    // Passes over NaN.
    DEVICE f32 largest() const {
        auto folded = scores;
        UNROLL for (u32 word = scores.WORDS - 1; word > 0; --word)
            folded.words[word / 2] = larger_scores<Score>(folded.words[word / 2], folded.words[word]);
        return fmaxf(fmaxf(to_f32(folded[0]), to_f32(folded[scores.PER_WORD - 1])), -infinity());
    }
};

// Groups that follow each other. The block's warps take turns at them, with one for each quad.
struct Span {
    u32 first, count;

    DEVICE u32 count_of_warp() const {
        constexpr u32 ROUND = WARPS * QUADS;
        const u32 rest = count % ROUND, before = warp_index() * QUADS;
        return count / ROUND * QUADS + (rest > before ? smaller(rest - before, QUADS) : 0);
    }

    DEVICE u32 group_of_warp(u32 index) const {
        return first + (index / QUADS * WARPS + threadIdx.x / WARP_SIZE) * QUADS + index % QUADS;
    }
};

struct Row {
    // Lies past every row.
    static constexpr u32 NO_GROUP = (1u << 31) / GROUP;
    u64 address, step;
    u32 tokens;

    static DEVICE Row of(const Parameters& parameters, u32 row) {
        const u64 step = Config::VECTORS ? sizeof(Score) : parameters.scores.col_bytes;
        return {byte_address(parameters.scores, 0, row, 0), step, parameters.vocabulary};
    }

    DEVICE u32 groups() const { return ceil_div(tokens, GROUP); }

    DEVICE f32 operator[](u32 token) const {
        return token < tokens ? to_f32(*global_pointer<Score>(address + token * step)) : -infinity();
    }

    DEVICE Quarter load(u32 group) const {
        Quarter quarter;
        auto& scores = quarter.scores;
        if constexpr (Config::VECTORS) {
            const u32 first = Quarter::token(group, 0);
            const uint4* const chunks = global_pointer<uint4>(address + first * step);
            UNROLL for (u32 chunk = 0; chunk < scores.WORDS / 4; ++chunk) {
                uint4 words = {~0u, ~0u, ~0u, ~0u};
                if (first + chunk * QUAD * Quarter::PER_CHUNK < tokens) words = chunks[chunk * QUAD];
                scores.words[4 * chunk] = words.x, scores.words[4 * chunk + 1] = words.y;
                scores.words[4 * chunk + 2] = words.z, scores.words[4 * chunk + 3] = words.w;
            }
        } else {
            UNROLL for (u32 index = 0; index < Quarter::COUNT; ++index) {
                const u32 token = Quarter::token(group, index);
                Score score = round_to<Score>(-infinity());
                if (token < tokens) score = *global_pointer<Score>(address + token * step);
                scores.set(index, score);
            }
        }
        return quarter;
    }

    // Deals `count` groups to the warp's quads, each of which keeps `DEPTH` on their way. `meanwhile` runs under the
    // first loads. All lanes call `take(group, quarter)`, and a quad with nothing left has `NO_GROUP`.
    template <u32 DEPTH> DEVICE void walk(u32 count, auto group_at, auto meanwhile, auto take) const {
        u32 groups[DEPTH];
        Quarter quarters[DEPTH];
        const u32 own = lane_index() / QUAD;
        UNROLL for (u32 slot = 0; slot < DEPTH; ++slot) {
            groups[slot] = own + slot * QUADS < count ? group_at(own + slot * QUADS) : NO_GROUP;
            quarters[slot] = load(groups[slot]);
        }
        meanwhile();
        NO_UNROLL for (u32 first = 0; first < count;) {
            UNROLL for (u32 slot = 0; slot < DEPTH; ++slot, first += QUADS) {
                if (first >= count) break;
                take(groups[slot], quarters[slot]);
                const u32 next = first + DEPTH * QUADS + own;
                groups[slot] = next < count ? group_at(next) : NO_GROUP;
                quarters[slot] = load(groups[slot]);
            }
        }
    }

    DEVICE void walk(Span span, auto meanwhile, auto take) const {
        walk<Config::DEPTH>(
            span.count_of_warp(), [&](u32 index) { return span.group_of_warp(index); }, meanwhile, take);
    }
};

DEVICE void store_token(const Parameters& parameters, u32 row, u32 token) {
    if (parameters.has_wide_tokens) element<i64>(parameters.tokens, 0, 0, row) = token;
    else element<i32>(parameters.tokens, 0, 0, row) = token;
}
