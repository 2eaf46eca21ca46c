// The gated delta rule token by token, in FP32. A state's rows are independent, so a block holds a few of one head.
//
// Eight lanes form a team. A team first stages one token for the whole block, and then takes its own rows through all
// staged tokens. Every operation is spelt out, so that no layout changes a bit.
#pragma once
#include "delta_net/work.cuh"
#include "ptx/dependent_launch.cuh"

constexpr u32 TEAM_LANES = 8;

DEVICE f32 team_sum(f32 value) {
    UNROLL for (u32 distance = 1; distance < TEAM_LANES; distance *= 2)
        value = __fadd_rn(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// A lane's columns of one row.
template <class Config> struct RowPart {
    static constexpr u32 PIECE = Config::PIECE, PIECES = Config::SIZE / (TEAM_LANES * PIECE);
    static_assert(PIECE == 4);
    f32 values[PIECES][PIECE];

    static DEVICE u32 first_col(u32 piece) { return (piece * TEAM_LANES + threadIdx.x % TEAM_LANES) * PIECE; }

    template <class T, bool VECTORS> DEVICE void load(const GlobalMatrix<T, VECTORS>& matrix, u32 row) {
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
            const auto chunk = matrix.template load<PIECE>(row, first_col(piece));
            UNROLL for (u32 i = 0; i < PIECE; ++i)
                values[piece][i] = to_f32(chunk[i]);
        }
    }

    template <bool VECTORS> DEVICE void store(const GlobalMatrix<f32, VECTORS>& matrix, u32 row) const {
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece)
            matrix.store(row, first_col(piece), Chunk<f32, PIECE>::rounded([&](u32 i) { return values[piece][i]; }));
    }

    DEVICE void read(const float4* shared) {
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
            const float4 four = shared[first_col(piece) / PIECE];
            values[piece][0] = four.x, values[piece][1] = four.y, values[piece][2] = four.z, values[piece][3] = four.w;
        }
    }

    DEVICE void write(float4* shared, f32 factor) const {
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) {
            const f32(&four)[PIECE] = values[piece];
            shared[first_col(piece) / PIECE] = {four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor};
        }
    }

    DEVICE f32 dot(const RowPart& other) const {
        f32 sums[2] = {};
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) UNROLL
            for (u32 i = 0; i < PIECE; ++i) sums[i % 2] = fmaf(values[piece][i], other.values[piece][i], sums[i % 2]);
        return team_sum(__fadd_rn(sums[0], sums[1]));
    }

    DEVICE void decay_and_add(f32 decay, f32 delta, const RowPart& key) {
        UNROLL for (u32 piece = 0; piece < PIECES; ++piece) UNROLL
            for (u32 i = 0; i < PIECE; ++i)
                values[piece][i] = fmaf(delta, key.values[piece][i], __fmul_rn(decay, values[piece][i]));
    }
};

template <class Config> struct StagedToken {
    float4 query[Config::SIZE / 4], key[Config::SIZE / 4];
    alignas(16) f32 value[Config::BLOCK_ROWS];
    f32 decay, beta;

    // The whole warp calls this. Teams past the span's end stage zeros.
    DEVICE void fill(const Work& work, u32 sequence, u32 head, u32 first_row, Span span, u32 token) {
        constexpr u32 PIECE = Config::PIECE;
        static_assert(Config::BLOCK_ROWS == TEAM_LANES * PIECE);
        const auto tokens = [&](const TokenView& view, u32 head) {
            return tokens_of<typename Config::Element, Config::TOKEN_VECTORS>(view, sequence, head, span, Config::SIZE);
        };
        const u32 key_head = head / work.sharers, row = threadIdx.x % TEAM_LANES * PIECE;
        StoredGates stored;
        if (token < span.count) stored.load(work, sequence, head, span.first + token);
        const auto values = tokens(work.value, head).template load<PIECE>(token, first_row + row);
        RowPart<Config> own_query, own_key;
        own_query.load(tokens(work.query, key_head), token);
        own_key.load(tokens(work.key, key_head), token);

        own_query.write(query, __fmul_rn(norm_factor(work, own_query.dot(own_query)), work.scale));
        own_key.write(key, norm_factor(work, own_key.dot(own_key)));
        UNROLL for (u32 i = 0; i < PIECE; ++i)
            value[row + i] = to_f32(values[i]);
        const Gates gates = stored.ready(work);
        if (row == 0) decay = expf(gates.log_decay), beta = gates.beta;
    }
};

template <class Config> DEVICE void recurrent(const Parameters& parameters) {
    using Element = typename Config::Element;
    constexpr u32 SIZE = Config::SIZE, TEAMS = Config::THREADS / TEAM_LANES, ROWS = Config::BLOCK_ROWS / TEAMS;
    constexpr u32 PARTS = SIZE / Config::BLOCK_ROWS, WARP_TEAMS = WARP_SIZE / TEAM_LANES;
    __shared__ StagedToken<Config> staged[TEAMS];
    const Work& work = parameters.work;
    const u32 sequence = blockIdx.x / PARTS / work.value_heads, head = blockIdx.x / PARTS % work.value_heads;
    const u32 team = threadIdx.x / TEAM_LANES, member = threadIdx.x % TEAM_LANES;
    const u32 block_row = blockIdx.x % PARTS * Config::BLOCK_ROWS, own_row = block_row + team * ROWS;
    wait_for_previous_kernel();
    allow_next_kernel();

    const Span span = span_of(work, sequence);
    const auto source = state_of<SIZE, Config::STATE_VECTORS>(work.source, sequence, head);
    RowPart<Config> state[ROWS];
    UNROLL for (u32 row = 0; row < ROWS; ++row)
        state[row].load(source, own_row + row);
    const auto store_state = [&](u32 step) {
        const auto target = state_of<SIZE, Config::STATE_VECTORS>(work.target, sequence, head, step);
        UNROLL for (u32 row = 0; row < ROWS; ++row)
            state[row].store(target, own_row + row);
    };
    const auto out = tokens_of<Element, false>(work.out, sequence, head, span, SIZE);

    NO_UNROLL for (u32 first = 0; first < span.count; first += TEAMS) {
        const u32 count = smaller(TEAMS, span.count - first);
        if (first > 0) __syncthreads();
        if (warp_index() * WARP_TEAMS < count) staged[team].fill(work, sequence, head, block_row, span, first + team);
        __syncthreads();
        NO_UNROLL for (u32 index = 0; index < count; ++index) {
            const StagedToken<Config>& token = staged[index];
            RowPart<Config> vector;
            vector.read(token.key);
            UNROLL for (u32 row = 0; row < ROWS; ++row) {
                const f32 error = fmaf(-token.decay, state[row].dot(vector), token.value[team * ROWS + row]);
                state[row].decay_and_add(token.decay, __fmul_rn(token.beta, error), vector);
            }
            vector.read(token.query);
            f32 result = 0;
            UNROLL for (u32 row = 0; row < ROWS; ++row) {
                const f32 sum = state[row].dot(vector);
                result = member == row ? sum : result;
            }
            if (member < ROWS) out.at(first + index, own_row + member) = round_to<Element>(result);
            if (first + index < work.stored_steps) store_state(first + index);
        }
    }
    if (work.stored_steps == 0) store_state(0);
}
