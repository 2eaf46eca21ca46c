// What a thread multiplies its values and their partners by: the norm's weights and the angles together. All of a
// token's heads share them.
#pragma once
#include "common/microscale.cuh"
#include "rope/rotary.cuh"

template <class Config, class Part> struct Factors {
    using Turn = Rotary<Config, Part>;
    using Weight = typename Part::Weight;
    using Angle = typename Config::Angle;
    Chunk<Weight, CHUNK> weights, partner_weights;
    Chunk<Angle, CHUNK> cosines, sines;
    f32 own[CHUNK], partner[CHUNK];

    // `may_turn` is false where the compiler can tell that no lane's chunk does.
    DEVICE void load_weights(const GlobalMatrix<Weight, Config::VECTORS>& weight, u32 col, bool may_turn) {
        weights = weight.template load<CHUNK>(0, col);
        if (may_turn) partner_weights = Turn::partners(weight, 0, col, weights);
    }

    DEVICE void load_angles(const GlobalMatrix<Angle, Config::VECTORS>& table, u32 position, u32 col) {
        cosines = Turn::angles(table, position, col, 0);
        sines = Turn::angles(table, position, col, Turn::HALF);
    }

    DEVICE void combine(u32 col, bool may_turn, f32 offset, bool has_angles) {
        UNROLL for (u32 index = 0; index < CHUNK; ++index) {
            const f32 sign = !has_angles ? __uint_as_float(F32_NAN) : Turn::is_second(col, index) ? 1 : -1;
            const bool turns = may_turn && Turn::contains(col, index);
            // Other values have a partner of zero, and adding minus zero keeps the sign of their own.
            own[index] = turns ? to_f32(cosines[index]) : 1;
            partner[index] = turns ? to_f32(sines[index]) * sign : -0.0f;
            if constexpr (Part::HAS_NORM) {
                own[index] *= offset + to_f32(weights[index]);
                partner[index] *= offset + to_f32(partner_weights[index]);
            }
        }
    }
};
