// A row of scores, which is read in groups of 64 neighbouring tokens. A quad holds a group.
#pragma once
#include "common/chunk.cuh"
#include "common/quad.cuh"
#include "ptx/pairs.cuh"
#include "sampling/keys.cuh"

constexpr u32 GROUP = Config::GROUP, THREADS = Config::THREADS, WARPS = THREADS / WARP_SIZE;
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

    // Visits the tokens whose scores pass a test that few do.
    DEVICE void for_each_where(u32 group, auto passes, auto visit) const {
        u32 passed = 0;
        UNROLL for (u32 index = 0; index < COUNT; ++index)
            passed |= u32(passes((*this)[index])) << index;
        NO_UNROLL for (; passed != 0; passed &= passed - 1)
            visit(token(group, __ffs(passed) - 1));
    }

    // Passes over NaN.
    DEVICE f32 largest() const {
        auto folded = scores;
        UNROLL for (u32 word = scores.WORDS - 1; word > 0; --word)
            folded.words[word / 2] = larger_scores<Score>(folded.words[word / 2], folded.words[word]);
        return fmaxf(fmaxf(to_f32(folded[0]), to_f32(folded[scores.PER_WORD - 1])), -infinity());
    }
};

struct Row {
    static constexpr u32 QUADS = THREADS / QUAD;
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

    // Deals `count` groups to the block's quads, each of which keeps `DEPTH` on their way. `meanwhile` runs under
    // the first loads. Whole warps call `take(group, quarter)`, and a quad with nothing left has `NO_GROUP`.
    template <u32 DEPTH> DEVICE void walk(u32 count, auto group_at, auto meanwhile, auto take) const {
        constexpr u32 PER_WARP = WARP_SIZE / QUAD;
        u32 groups[DEPTH];
        Quarter quarters[DEPTH];
        const u32 own = threadIdx.x / QUAD;
        UNROLL for (u32 slot = 0; slot < DEPTH; ++slot) {
            groups[slot] = own + slot * QUADS < count ? group_at(own + slot * QUADS) : NO_GROUP;
            quarters[slot] = load(groups[slot]);
        }
        meanwhile();
        NO_UNROLL for (u32 first = warp_index() * PER_WARP; first < count;) {
            UNROLL for (u32 slot = 0; slot < DEPTH; ++slot, first += QUADS) {
                if (first >= count) break;
                take(groups[slot], quarters[slot]);
                const u32 next = first + own % PER_WARP + DEPTH * QUADS;
                groups[slot] = next < count ? group_at(next) : NO_GROUP;
                quarters[slot] = load(groups[slot]);
            }
        }
    }

    // The first token that has the score of `best`, in the group that this key names. A whole warp calls it.
    DEVICE u32 first_with_score(Key best) const {
        const u32 token = token_of(best) / GROUP * GROUP + lane_index(), other = token + WARP_SIZE;
        const f32 score = (*this)[token], other_score = (*this)[other], wanted = score_of(best);
        const u32 found = __reduce_min_sync(ALL_LANES, score == wanted ? token : other_score == wanted ? other : ~0u);
        return found < tokens ? found : 0;
    }
};

DEVICE void store_token(const Parameters& parameters, u32 row, u32 token) {
    if (parameters.has_wide_tokens) element<i64>(parameters.tokens, 0, 0, row) = token;
    else element<i32>(parameters.tokens, 0, 0, row) = token;
}
