// Norms, RoPE and the append to a cache. A warp takes some heads of one token's query, key or value. LANES threads
// share a head, and each holds HELD chunks of HEADS heads, which share their angles and weights. With many
// tokens, it goes on to further heads in later rounds.
#pragma once
#include "common/index.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/small_copies.cuh"
#include "rope/factors.cuh"
#include "rope/target.cuh"

template <class Matrix> DEVICE void skip_rows(Matrix& matrix, u32 count) {
    matrix.address += count * matrix.row_bytes;
    matrix.rows -= smaller(count, matrix.rows);
}

template <class Part, class Values> DEVICE f32 inverse_rms(const Values (&values)[Part::HELD], f32 eps) {
    f32 squares = 0;
    UNROLL for (u32 index = 0; index < Part::HELD * CHUNK; ++index) {
        const f32 value = to_f32(values[index / CHUNK][index % CHUNK]);
        squares = fmaf(value, value, squares);
    }
    UNROLL for (u32 distance = 1; distance < Part::LANES; distance *= 2)
        squares += __shfl_xor_sync(ALL_LANES, squares, distance);
    return rsqrtf(fmaf(squares, 1.0f / Part::SIZE, eps));
}

template <class Config, class Part>
DEVICE void transform_heads(const Parameters& parameters, const PartView& view, u32 token, u32 warp) {
    using Input = typename Config::Input;
    using Angle = typename Config::Angle;
    using Weight = typename Part::Weight;
    using Turn = Rotary<Config, Part>;
    constexpr u32 LANES = Part::LANES, HELD = Part::HELD, HEADS = Part::HEADS;
    constexpr u32 STEP = LANES * CHUNK, ABREAST = WARP_SIZE / LANES, ROUND = ABREAST * HEADS;
    constexpr bool ROTATES = Turn::SIZE > 0;
    constexpr auto turns = [](u32 at) { return Turn::meets(at * STEP, (at + 1) * STEP); };

    const u32 first_head = warp * ROUND * parameters.rounds + lane_index() / LANES,
              first_col = lane_index() % LANES * CHUNK;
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
        // Prefetches of one line queue up, so each has one warp.
        if (Part::HAS_NORM && token == 0 && warp == 0) prefetch(weight.address, Part::SIZE * sizeof(Weight));
        if constexpr (ROTATES) position = IndexEntry::of(parameters.positions, token).or_end(table.rows);
        if (view.first_warp + warp == 0 && position < table.rows)
            prefetch(table.address + position * table.row_bytes, Turn::SIZE * sizeof(Angle));
        if (Part::IS_CACHED && warp == 0) prefetch(parameters.slots.address + token * parameters.slots.entry_bytes, 1);
    }
    // Keeps the arithmetic of these addresses ahead of the wait.
    asm volatile(
        ""
        : "+l"(source.address), "+l"(source.row_bytes), "+l"(target.heads.address), "+l"(target.heads.row_bytes));
    allow_next_kernel_if_small();
    wait_for_previous_kernel();
    allow_next_kernel();

    // If the guess holds, everything arrives in one round trip.
    Chunk<Input, CHUNK> values[HEADS][HELD], partners[HEADS][HELD];
    Factors<Config, Part> factors[HELD];
    const auto load_heads = [&] {
        UNROLL for (u32 index = 0; index < HELD * HEADS; ++index) {
            const u32 at = index / HEADS, own = index % HEADS, col = first_col + at * STEP;
            values[own][at] = source.template load<CHUNK>(own * ABREAST, col);
            if (turns(at)) partners[own][at] = Turn::partners(source, own * ABREAST, col, values[own][at]);
        }
    };
    load_heads();
    UNROLL for (u32 at = 0; at < HELD; ++at)
        if (Part::HAS_NORM) factors[at].load_weights(weight, first_col + at * STEP, turns(at));
    IndexEntry of_slot;
    if constexpr (Part::IS_CACHED) of_slot = IndexEntry::of(parameters.slots, token);
    const u32 rounds = smaller(parameters.rounds, ceil_div(view.heads - warp * ROUND * parameters.rounds, ROUND));
    NO_UNROLL for (u32 head = ROUND; Config::VECTORS && head < smaller(rounds * ROUND, heads); head += ABREAST) {
        UNROLL for (u32 at = 0; at < HELD; ++at)
            if (const u32 col = first_col + at * STEP; col < Part::SIZE)
                prefetch_to_l2(source.address + head * source.row_bytes + col * sizeof(Input));
    }
    // As a loop, this also keeps the assembler from putting arithmetic, and so a wait, among the loads.
    if constexpr (ROTATES) {
        u32 guess;
        NO_UNROLL do {
            guess = position;
            UNROLL for (u32 at = 0; at < HELD; ++at)
                if (turns(at)) factors[at].load_angles(table, guess, first_col + at * STEP);
            position = IndexEntry::of(parameters.positions, token).or_end(table.rows);
        } while (position != guess);
    }
    UNROLL for (u32 at = 0; at < HELD; ++at)
        factors[at].combine(first_col + at * STEP, turns(at), parameters.offset, position < table.rows);
    if constexpr (Part::IS_CACHED) target.move_to_slot(parameters, view, of_slot.or_end(parameters.slot_count));

    NO_UNROLL for (u32 round = 1;; ++round) {
        // Every lane has read its partners before any writes, so a result may replace its input.
        __syncwarp();
        UNROLL for (u32 own = 0; own < HEADS; ++own) {
            const f32 scale = Part::HAS_NORM ? inverse_rms<Part>(values[own], view.eps) : 1;
            UNROLL for (u32 at = 0; at < HELD; ++at) {
                const u32 col = first_col + at * STEP;
                const auto result = [&](u32 index) {
                    const f32 term = to_f32(values[own][at][index]) * factors[at].own[index];
                    const f32 partner = to_f32(partners[own][at][index]);
                    return (turns(at) ? fmaf(partner, factors[at].partner[index], term) : term) * scale;
                };
                target.store(view, own * ABREAST, col, Chunk<Input, CHUNK>::rounded(result));
            }
        }
        if (round == rounds) break;
        skip_rows(source, ROUND), skip_rows(target.heads, ROUND);
        load_heads();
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
