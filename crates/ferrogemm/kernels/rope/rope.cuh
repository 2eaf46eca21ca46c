// Norms, RoPE and the append to a cache. A warp takes some heads of one token's query, key or value. LANES threads
// share a head, and each holds HELD chunks of HEADS heads, which share their angles and weights.
#pragma once
#include "common/index.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/small_copies.cuh"
#include "rope/target.cuh"

template <class Config, class Part>
DEVICE void transform_heads(const Parameters& parameters, const PartView& view, u32 token, u32 warp) {
    using Input = typename Config::Input;
    using Angle = typename Config::Angle;
    using Weight = typename Part::Weight;
    using Turn = Rotary<Config, Part>;
    constexpr u32 LANES = Part::LANES, HELD = Part::HELD, HEADS = Part::HEADS;
    constexpr u32 STEP = LANES * CHUNK, ABREAST = WARP_SIZE / LANES;
    constexpr bool ROTATES = Turn::SIZE > 0;

    const u32 first_head = warp * ABREAST * HEADS + lane_index() / LANES, first_col = lane_index() % LANES * CHUNK;
    const u32 heads = view.heads - smaller(first_head, view.heads);
    auto source = GlobalMatrix<Input, Config::VECTORS>::of(view.source, token, heads, Part::SIZE);
    source.address += first_head * source.row_bytes;
    Target<Config, Part> target(view, first_head, heads);
    if constexpr (!Part::IS_CACHED) target.move_to(view, token, 0);
    const auto weight = GlobalMatrix<Weight, Config::VECTORS>::of(view.weight, 0, 1, Part::SIZE);
    const auto table = GlobalMatrix<Angle, Config::VECTORS>::of(parameters.table, 0, parameters.table_rows, Turn::SIZE);

    // Weights and angles have left L2 since a model's last layer. The position is a guess until after the wait.
    u32 position = table.rows;
    if (Config::VECTORS && token < parameters.early_tokens) {
        constexpr u32 SECTOR = 32;
        const auto prefetch = [&](u64 address, u32 bytes) {
            NO_UNROLL for (u32 at = lane_index() * SECTOR; at < bytes; at += WARP_SIZE * SECTOR)
                prefetch_to_l2(address + at);
        };
        if constexpr (Part::HAS_NORM) prefetch(weight.address, Part::SIZE * sizeof(Weight));
        if constexpr (Part::IS_CACHED) prefetch(parameters.slots.address + token * parameters.slots.entry_bytes, 1);
        if constexpr (ROTATES) position = IndexEntry::of(parameters.positions, token).or_end(table.rows);
        if (position < table.rows) prefetch(table.address + position * table.row_bytes, Turn::SIZE * sizeof(Angle));
    }
    // Keeps the arithmetic of these addresses ahead of the wait.
    asm volatile(
        ""
        : "+l"(source.address), "+l"(source.row_bytes), "+l"(target.heads.address), "+l"(target.heads.row_bytes));
    wait_for_previous_kernel();
    allow_next_kernel();

    // If the guess holds, everything arrives in one round trip.
    Chunk<Input, CHUNK> values[HELD][HEADS], partners[HELD][HEADS];
    Chunk<Weight, CHUNK> weights[HELD], partner_weights[HELD];
    Chunk<Angle, CHUNK> cosines[HELD], sines[HELD];
    UNROLL for (u32 at = 0; at < HELD; ++at) {
        const u32 col = first_col + at * STEP;
        const bool turns = Turn::meets(at * STEP, (at + 1) * STEP);
        UNROLL for (u32 own = 0; own < HEADS; ++own) {
            values[at][own] = source.template load<CHUNK>(own * ABREAST, col);
            if (turns) partners[at][own] = Turn::partners(source, own * ABREAST, col, values[at][own]);
        }
        if (Part::HAS_NORM) weights[at] = weight.template load<CHUNK>(0, col);
        if (Part::HAS_NORM && turns) partner_weights[at] = Turn::partners(weight, 0, col, weights[at]);
    }
    IndexEntry of_slot;
    if constexpr (Part::IS_CACHED) of_slot = IndexEntry::of(parameters.slots, token);
    // As a loop, this also keeps the assembler from putting arithmetic, and so a wait, among the loads.
    if constexpr (ROTATES) {
        u32 guess;
        NO_UNROLL do {
            guess = position;
            UNROLL for (u32 at = 0; at < HELD; ++at) {
                if (!Turn::meets(at * STEP, (at + 1) * STEP)) continue;
                cosines[at] = Turn::angles(table, guess, first_col + at * STEP, 0);
                sines[at] = Turn::angles(table, guess, first_col + at * STEP, Turn::HALF);
            }
            position = IndexEntry::of(parameters.positions, token).or_end(table.rows);
        } while (position != guess);
    }
    // Every lane has read its partners before any writes, so a result may replace its input.
    __syncwarp();

    if constexpr (Part::IS_CACHED) target.move_to_slot(parameters, view, of_slot.or_end(parameters.slot_count));
    UNROLL for (u32 own = 0; own < HEADS; ++own) {
        f32 scale = 0;
        if constexpr (Part::HAS_NORM) {
            f32 squares = 0;
            UNROLL for (u32 index = 0; index < HELD * CHUNK; ++index) {
                const f32 value = to_f32(values[index / CHUNK][own][index % CHUNK]);
                squares = fmaf(value, value, squares);
            }
            UNROLL for (u32 distance = 1; distance < LANES; distance *= 2)
                squares += __shfl_xor_sync(ALL_LANES, squares, distance);
            scale = rsqrtf(fmaf(squares, 1.0f / Part::SIZE, view.eps));
        }
        const auto normalized = [&](Input value, Weight weight) {
            return Part::HAS_NORM ? to_f32(value) * scale * (parameters.offset + to_f32(weight)) : to_f32(value);
        };
        UNROLL for (u32 at = 0; at < HELD; ++at) {
            const u32 col = first_col + at * STEP;
            const auto result = [&](u32 index) {
                const f32 value = normalized(values[at][own][index], weights[at][index]);
                const f32 partner = normalized(partners[at][own][index], partner_weights[at][index]);
                const f32 sine = to_f32(sines[at][index]);
                const f32 sign = position == table.rows        ? __uint_as_float(F32_NAN)
                                 : Turn::is_second(col, index) ? 1
                                                               : -1;
                const f32 turned = fmaf(value, to_f32(cosines[at][index]), partner * (sine * sign));
                return Turn::meets(at * STEP, (at + 1) * STEP) && Turn::contains(col, index) ? turned : value;
            };
            target.store(view, own * ABREAST, col, Chunk<Input, CHUNK>::rounded(result));
        }
    }
}

template <class Config, class Query, class Key, class Value> DEVICE void rope(const Parameters& parameters) {
    const u32 task = blockIdx.x * (Config::THREADS / WARP_SIZE) + warp_index();
    const u32 token = task / parameters.warps_per_token, warp = task - token * parameters.warps_per_token.value;
    if (token >= parameters.tokens) return;
    if (warp < parameters.key.first_warp) {
        if constexpr (Query::SIZE > 0) transform_heads<Config, Query>(parameters, parameters.query, token, warp);
    } else if (warp < parameters.value.first_warp) {
        if constexpr (Key::SIZE > 0)
            transform_heads<Config, Key>(parameters, parameters.key, token, warp - parameters.key.first_warp);
    } else if constexpr (Value::SIZE > 0) {
        transform_heads<Config, Value>(parameters, parameters.value, token, warp - parameters.value.first_warp);
    }
}
