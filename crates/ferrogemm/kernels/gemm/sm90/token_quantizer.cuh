// Quantizes a few tokens on their way into the stages, which spares the launch that would do it first. Every
// block does so for itself. The bits are those of `quantize/block_fp8.cuh` and `moe/activate.cuh`.
#pragma once
#include "common/block_scale.cuh"
#include "common/chunk.cuh"
#include "common/swiglu.cuh"
#include "common/warp_scan.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/small_copies.cuh"
#include "ptx/tma.cuh"
#include "gemm/sm90/stages.cuh"

template <class Config> struct TokenQuantizer {
    using Token = typename Config::Token;
    // A team of lanes takes one token's block of scales, and a pass is one token for each team.
    static constexpr u32 CHUNK = 16, TEAM = LINE_BYTES / CHUNK, TEAMS = WARP_SIZE / TEAM;
    // As many passes at a time as 32 registers hold.
    static constexpr u32 PASSES =
        smaller<u32>(Config::tile_cols / TEAMS, 8 / sizeof(Token) / (Config::activates_tokens ? 2 : 1));
    static_assert(Config::is_swapped && !Config::shares_b && Config::stages >= Config::quantizer_warps);

    static DEVICE Chunk<Token, CHUNK> read(u64 address, bool is_live) {
        Chunk<Token, CHUNK> chunk;
        UNROLL for (u32 part = 0; part < chunk.WORDS / 4; ++part) {
            const uint4 vector = is_live ? global_pointer<uint4>(address)[part] : uint4{};
            u32* words = &chunk.words[4 * part];
            words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
        }
        return chunk;
    }

    static DEVICE Chunk<Token, CHUNK> load(const Parameters& parameters, u32 row, u32 col, bool is_live) {
        const TokenSource& tokens = parameters.tokens;
        if constexpr (is_present<typename Config::Label> && !Config::activates_tokens) row /= tokens.rows_per_token;
        const u64 address = tokens.values.address + row * tokens.values.row_bytes + col * sizeof(Token);
        is_live &= col < parameters.k;
        if constexpr (Config::activates_tokens) {
            const Gating& gating = parameters.gating;
            const auto gate = read(address + gating.first_gate * sizeof(Token), is_live),
                       up = read(address + gating.first_up * sizeof(Token), is_live);
            return gate.rounded([&](u32 i) {
                f32 one_gate = gate[i], one_up = up[i];
                clamp_gate_and_up(one_gate, one_up, gating.limit);
                return swiglu(one_gate, one_up);
            });
        } else {
            return read(address, is_live);
        }
    }

    static DEVICE void fill(const Parameters& parameters, const Tile& tile, i32 k, const Stages<Config>& stages) {
        const u32 team = lane_index() / TEAM, member = lane_index() % TEAM;
        NO_UNROLL for (i32 first = 0; first < tile.cols; first += PASSES * TEAMS) {
            auto token_of = [&](u32 pass) { return first + i32(pass * TEAMS + team); };
            Chunk<Token, CHUNK> chunks[PASSES];
            UNROLL for (u32 pass = 0; pass < PASSES; ++pass)
                chunks[pass] = load(parameters, tile.col + token_of(pass), k * LINE_BYTES + member * CHUNK,
                                    token_of(pass) < tile.cols);

            // Dividing is slow, so each of a team's first lanes does it for one pass.
            Amax<Token> own;
            UNROLL for (u32 pass = 0; pass < PASSES; ++pass) {
                Amax<Token> amax = Amax<Token>::of(chunks[pass].words);
                amax.template merge_lanes<TEAM>();
                if (pass == member) own = amax;
            }
            const BlockScale scale = BlockScale::of(own, false);

            stages.wait_until_empty();
            if (member < PASSES)
                store_shared(stages.b_scales() + col_scale_place<Config>(token_of(member)) * 4,
                             __float_as_uint(scale.scale));
            UNROLL for (u32 pass = 0; pass < PASSES; ++pass) {
                const f32 reciprocal = from_lane(scale.reciprocal, team * TEAM + pass);
                const auto [codes] =
                    Chunk<e4m3, CHUNK>::rounded([&](u32 i) { return to_f32(chunks[pass][i]) * reciprocal; });
                store_shared(stages.b() + swizzled<LINE_BYTES>(token_of(pass) * LINE_BYTES + member * CHUNK), codes[0],
                             codes[1], codes[2], codes[3]);
            }
        }
    }

    // Tokens that are not in L2 would queue behind the weights, again for each turn. The blocks share out their lines.
    static DEVICE void prefetch(const Parameters& parameters, u32 warp) {
        const TokenSource& tokens = parameters.tokens;
        const u32 lines = ceil_div<u32>(parameters.k * sizeof(Token), LINE_BYTES);
        const u32 line = (warp * WARP_SIZE + lane_index()) * gridDim.x + blockIdx.x, token = line / lines;
        if (token * u64(tokens.rows_per_token) < parameters.extents.cols)
            prefetch_to_l2(tokens.values.address + token * tokens.values.row_bytes + line % lines * LINE_BYTES);
    }

    // The warps take the stages in turn, so that each has several stages' time to wait for its loads.
    static DEVICE void run(const Parameters& parameters, TileQueue tiles, Stages<Config> stages, u32 warp) {
        u32 turn = 0;
        if constexpr (!Config::activates_tokens) prefetch(parameters, warp);
        wait_for_previous_kernel();
        for (; tiles.wait(); tiles.pop()) {
            const Tile tile = tiles.front();
            NO_UNROLL for (i32 k = tile.k_first; k < tile.k_first + tile.k_count; ++k, stages.advance()) {
                if (turn++ % Config::quantizer_warps != warp) continue;
                fill(parameters, tile, k, stages);
                fence_async_proxy();
                __syncwarp();
                if (elect_one()) stages.full_barrier().arrive();
                __syncwarp();
            }
        }
    }
};
