// The parallel pass: a warpgroup makes the records of one chunk, for the value heads that share a key head.
//
// With D[i][j] the decay from token j to token i, and normalized queries and keys:
//   L = diag(beta) (D * K K^T) below the diagonal,   T = (I + L)^-1 diag(beta),
//   Writing = diag(decay to the chunk's end) T,      Reading = (D * Q K^T up to the diagonal) T.
// Warp w has piece w of the rows. It needs Q K^T up to its piece, and K K^T from there on, as columns of L.
#pragma once
#include "common/warp_scan.cuh"
#include "delta_net/segments.cuh"
#include "delta_net/triangular.cuh"
#include "ptx/dependent_launch.cuh"

// Where the passes overlap, a block has several, each at a task of its own.
template <class Config> DEVICE void sync_warpgroup() {
    if constexpr (Config::OVERLAPS)
        asm volatile("bar.sync %0, %1;" : : "r"(1 + threadIdx.x / GROUP_THREADS), "n"(GROUP_THREADS) : "memory");
    else __syncthreads();
}

DEVICE f32 power_of_two(f32 exponent) {
    f32 power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

DEVICE f32 of_pair(float2 pair, u32 index) { return index ? pair.y : pair.x; }

// One number for each token of the chunk, in shared memory.
struct TokenVector {
    static constexpr u32 BYTES = CHUNK * sizeof(f32);
    u32 address;

    DEVICE f32 at(u32 token) const { return load_shared_f32(address + token * sizeof(f32)); }
    DEVICE void set(u32 token, f32 value) const { store_shared(address + token * sizeof(f32), __float_as_uint(value)); }
    // For a lane's two accumulator rows in a piece, and its two columns in a tile.
    DEVICE float2 in_rows(u32 piece) const {
        const u32 row = piece * PIECE + lane_index() / 4;
        return {at(row), at(row + TILE)};
    }
    DEVICE float2 in_columns(u32 tile) const { return load_shared_f32x2(address + tile * 32 + lane_index() % 4 * 8); }
};

struct PreparingMemory {
    static constexpr u32 VECTORS = 4 * PANEL_BYTES;
    static_assert(2 * NegatedLower::BYTES <= VECTORS && Chunked::MOST_SORTED * sizeof(u64) <= VECTORS);
    static_assert(VECTORS + (2 + 2 * Chunked::PREPARED_HEADS) * TokenVector::BYTES == Chunked::PREPARING_BYTES);
    u32 base;

    DEVICE u32 keys() const { return base; }
    DEVICE u32 queries() const { return base + 2 * PANEL_BYTES; }
    // Heads take turns in the place of the keys and in that of the queries, which saves a barrier.
    DEVICE NegatedLower lower(u32 head) const { return {base + head % 2 * NegatedLower::BYTES}; }

    DEVICE TokenVector vector(u32 index) const { return {base + VECTORS + index * TokenVector::BYTES}; }
    DEVICE TokenVector key_norms() const { return vector(0); }
    DEVICE TokenVector query_norms() const { return vector(1); }
    // The base-2 logarithm of the decay since the chunk's start.
    DEVICE TokenVector levels(u32 head) const { return vector(2 + 2 * head); }
    DEVICE TokenVector betas(u32 head) const { return vector(3 + 2 * head); }
};

// One warp's work, with two tokens for each lane. Dead tokens neither decay nor write.
DEVICE void stage_gates(const Work& work, u32 sequence, u32 head, Span span, TokenVector levels, TokenVector betas) {
    // A decay that leaves nothing anyway must not swamp the later ones in the running sum.
    constexpr f32 LOG2_E = 1.44269504f, LOWEST_LEVEL = -64;
    const u32 token = 2 * lane_index();
    StoredGates stored[2];
    UNROLL for (u32 i = 0; i < 2; ++i)
        if (token + i < span.count) stored[i].load(work, sequence, head, span.first + token + i);
    f32 steps[2];
    UNROLL for (u32 i = 0; i < 2; ++i) {
        const Gates gates = stored[i].ready(work);
        const bool is_live = token + i < span.count;
        const f32 step = is_live ? gates.log_decay * LOG2_E : 0;
        steps[i] = step < LOWEST_LEVEL ? LOWEST_LEVEL : step;
        betas.set(token + i, is_live ? gates.beta : 0);
    }
    const f32 level = running_sum(steps[0] + steps[1]);
    levels.set(token, level - steps[1]);
    levels.set(token + 1, level);
}

// A warp's rows of both products, as five pieces: those of Q K^T from the diagonal leftwards, and then those of K K^T
// from the right edge back to the diagonal. So every warp has the same work, in the same registers.
template <class Config> struct Similarities {
    using Element = typename Config::Element;
    f32 pieces[CHUNK_PIECES + 1][8] = {};

    DEVICE const f32* queries_with_keys(u32 leftwards, u32 half) const { return pieces[leftwards] + 4 * half; }
    DEVICE const f32* keys_with_keys(u32 rightwards, u32 half) const {
        return pieces[CHUNK_PIECES - rightwards] + 4 * half;
    }

    // Also finds the norms, from the diagonals.
    DEVICE void multiply(const Work& work, PreparingMemory memory, u32 piece) {
        const FragmentReader<Side::A, PIECE> own_rows(piece * PIECE);
        const FragmentReader<Side::B, CHUNK> all_rows(0);
        f32 query_squares[8] = {};
        // Unrolled further, the assembler reads ahead into registers that are not there.
        _Pragma("unroll 2") for (u32 step = 0; step < Config::SIZE / PIECE; ++step) {
            const u32 panel = step / MMAS_PER_LINE * PANEL_BYTES, k_step = step % MMAS_PER_LINE;
            u32 keys[4], queries[4], others[4];
            own_rows.read(keys, memory.keys() + panel, 0, k_step);
            own_rows.read(queries, memory.queries() + panel, 0, k_step);
            all_rows.read(others, memory.queries() + panel, piece, k_step);
            multiply_piece<Element>(query_squares, queries, others);
            all_rows.read(others, memory.keys() + panel, piece, k_step);
            multiply_piece<Element>(pieces[0], queries, others);
            multiply_piece<Element>(pieces[CHUNK_PIECES], keys, others);
            UNROLL for (u32 index = 1; index < CHUNK_PIECES; ++index) {
                all_rows.read(others, memory.keys() + panel, (piece - index) % CHUNK_PIECES, k_step);
                if (index <= piece) multiply_piece<Element>(pieces[index], queries, others);
                else multiply_piece<Element>(pieces[index], keys, others);
            }
        }
        const u32 row = lane_index() / 4;
        if (lane_index() % 4 != row / 2) return;
        UNROLL for (u32 half = 0; half < 2; ++half) {
            const auto norm = [&](const f32(&sums)[8]) {
                return norm_factor(work, row % 2 ? sums[6 * half + 1] : sums[6 * half]);
            };
            memory.key_norms().set(piece * PIECE + half * TILE + row, norm(pieces[CHUNK_PIECES]));
            memory.query_norms().set(piece * PIECE + half * TILE + row, norm(query_squares) * work.scale);
        }
    }

    DEVICE void normalize(PreparingMemory memory, u32 piece) {
        UNROLL for (u32 index = 0; index <= CHUNK_PIECES; ++index) {
            const float2 own = (index <= piece ? memory.query_norms() : memory.key_norms()).in_rows(piece);
            UNROLL for (u32 half = 0; half < 2; ++half) {
                const float2 other = memory.key_norms().in_columns((piece - index) % CHUNK_PIECES * 2 + half);
                UNROLL for (u32 i = 0; i < 4; ++i)
                    pieces[index][4 * half + i] *= of_pair(own, i / 2) * of_pair(other, i % 2);
            }
        }
    }
};

// Stores the warp's 16 columns of -L for the task's value head `head`.
template <class Config>
DEVICE void stage_lower(const Similarities<Config>& similarities, PreparingMemory memory, u32 piece, u32 head) {
    const float2 own_levels = memory.levels(head).in_rows(piece);
    UNROLL for (u32 below = 0; below < CHUNK_TILES; ++below) {
        if (piece + below / 2 >= CHUNK_PIECES) break;
        const u32 tile = 2 * piece + below;
        const float2 levels = memory.levels(head).in_columns(tile), betas = memory.betas(head).in_columns(tile);
        UNROLL for (u32 half = 0; half <= smaller(below, 1u); ++half) {
            const auto entry = [&](u32 i) {
                const f32 decay = power_of_two(of_pair(levels, i) - of_pair(own_levels, half));
                const f32 value =
                    -of_pair(betas, i) * decay * similarities.keys_with_keys(below / 2, below % 2)[2 * half + i];
                return below == half ? value : as_tf32(value);
            };
            memory.lower(head).store(tile, 2 * piece + half, entry(0), entry(1));
        }
    }
    memory.lower(head).invert_diagonal(piece);
}

// Stores a tile of the warp's rows of a matrix, with its columns times `betas`.
template <class Element>
DEVICE void store_tile(Record record, Matrix matrix, const f32 (&sums)[4], u32 piece, u32 tile, float2 betas) {
    const u64 address = record.address + (Bands::packed(tile / 2) + 2 * piece * Bands::ROW_BYTES + lane_index() * 4);
    UNROLL for (u32 half = 0; half < 2; ++half)
        *global_pointer<u32>(address + Bands::within(matrix, half, tile)) =
            pack_pair<Element>(sums[2 * half] * betas.x, sums[2 * half + 1] * betas.y);
}

// Needs all of the head's -L.
template <class Config>
DEVICE void store_triangles(Record record, const Similarities<Config>& similarities, PreparingMemory memory, u32 piece,
                            u32 head) {
    using Element = typename Config::Element;
    const TokenVector levels = memory.levels(head);
    const f32 last_level = levels.at(CHUNK - 1);
    const float2 own_levels = levels.in_rows(piece), norms = memory.key_norms().in_rows(piece);
    const float2 to_end{power_of_two(last_level - own_levels.x) * norms.x,
                        power_of_two(last_level - own_levels.y) * norms.y};
    Substitution<2> substitution;
    UNROLL for (u32 done = 0; done < CHUNK_TILES; ++done) {
        if (done / 2 > piece) break;
        const u32 tile = 2 * piece + 1 - done;
        const float2 other_levels = levels.in_columns(tile), betas = memory.betas(head).in_columns(tile);
        f32 sums[2][4];
        UNROLL for (u32 i = 0; i < 4; ++i) {
            const i32 tiles_below = done + i / 2 - 1, within = lane_index() / 4 - (lane_index() % 4 * 2 + i % 2);
            const i32 below = tiles_below == 0 ? within : tiles_below;
            const f32 decay = power_of_two(of_pair(own_levels, i / 2) - of_pair(other_levels, i % 2));
            sums[0][i] = below == 0 ? of_pair(to_end, i / 2) : 0;
            sums[1][i] = below < 0 ? 0 : decay * similarities.queries_with_keys(done / 2, 1 - done % 2)[i];
        }
        substitution.solve(sums, memory.lower(head), piece, done);
        store_tile<Element>(record, Matrix::Writing, sums[0], piece, tile, betas);
        store_tile<Element>(record, Matrix::Reading, sums[1], piece, tile, betas);
    }
}

// Two warps take a token for each lane.
DEVICE void store_factors(Record record, PreparingMemory memory, u32 piece, u32 head) {
    const u32 token = piece * WARP_SIZE + lane_index();
    const f32 decay = power_of_two(memory.levels(head).at(token));
    const u64 factors = record.address + Record::FACTORS;
    *global_pointer<f32>(factors + Factors::OF_KEYS + Factors::offset(token)) = -decay * memory.key_norms().at(token);
    *global_pointer<f32>(factors + Factors::OF_QUERIES + Factors::offset(token)) =
        decay * memory.query_norms().at(token);
    if (token == CHUNK - 1) *global_pointer<float4>(factors + Factors::DECAY) = {decay, 0, 0, 0};
}

// Some value heads of one key head, in one record. Tasks are numbered record by record.
struct PreparingTask {
    u32 record, key_head, first_head, heads;

    DEVICE PreparingTask(const Parameters& parameters, u32 task) {
        const Chunking& chunking = parameters.chunking;
        const u32 sharers = parameters.work.sharers, shares = ceil_div(sharers, Chunked::PREPARED_HEADS);
        const u32 within = task % chunking.tasks_per_record, skipped = within % shares * Chunked::PREPARED_HEADS;
        record = task / chunking.tasks_per_record;
        key_head = within / shares;
        first_head = key_head * sharers + skipped;
        heads = smaller(Chunked::PREPARED_HEADS, sharers - skipped);
    }
};

// Asks L2 for the chunk from token `first` on, as far as there is one.
template <u32 SIZE> DEVICE void prefetch_chunk(const Parameters& parameters, u32 key_head, u32 first) {
    const u32 token = first + threadIdx.x % CHUNK;
    if (token >= parameters.chunking.total_tokens) return;
    const bool takes_keys = threadIdx.x % GROUP_THREADS < CHUNK;
    const u64 row = takes_keys ? byte_address(parameters.work.key.heads, key_head, token, 0)
                               : byte_address(parameters.work.query.heads, key_head, token, 0);
    UNROLL for (u32 panel = 0; panel < SIZE / PANEL_COLS; ++panel)
        prefetch_to_l2(row + panel * LINE_BYTES);
}

// `chunk` runs from the chunk's first token to the sequence's end.
template <class Config>
DEVICE void prepare_chunk(const Parameters& parameters, PreparingMemory memory, const PreparingTask& task, u32 sequence,
                          Span chunk) {
    static_assert(Chunked::PREPARED_HEADS <= WARPGROUP_WARPS);
    using Rows = ChunkRows<Config::SIZE, GROUP_THREADS>;
    const Work& work = parameters.work;
    Rows(work.key, task.key_head, chunk.first, chunk.count).load_async(memory.keys());
    Rows(work.query, task.key_head, chunk.first, chunk.count).load_async(memory.queries());
    // The last piece has the most to solve. Tasks take turns, or one scheduler would get all of those.
    u32 piece = (warp_index() + task.record + task.key_head) % CHUNK_PIECES;
    if (piece < task.heads) {
        const Span own{chunk.first - (is_given(work.offsets) ? 0 : sequence * work.tokens), chunk.count};
        stage_gates(work, sequence, task.first_head + piece, own, memory.levels(piece), memory.betas(piece));
    }
    wait_for_own_copies();
    sync_warpgroup<Config>();
    // Tasks that began together would otherwise load together, and then all leave the memory idle.
    if constexpr (!Config::OVERLAPS)
        prefetch_chunk<Config::SIZE>(parameters, task.key_head, chunk.first - parameters.chunking.wave_tokens);

    Similarities<Config> similarities;
    similarities.multiply(work, memory, piece);
    sync_warpgroup<Config>();
    similarities.normalize(memory, piece);
    Record record(parameters, task.record, task.first_head);
    NO_UNROLL for (u32 head = 0; head < task.heads; ++head, record.address += Chunked::RECORD_STRIDE) {
        // Addresses that were hoisted out of this loop would spill.
        asm volatile("" : "+r"(piece), "+r"(memory.base));
        stage_lower(similarities, memory, piece, head);
        sync_warpgroup<Config>();
        // These pieces have the least to solve.
        if (piece < CHUNK / WARP_SIZE) store_factors(record, memory, piece, head);
        store_triangles(record, similarities, memory, piece, head);
    }
}

template <class Config> DEVICE void prepare(const Parameters& parameters) {
    const Work& work = parameters.work;
    const PreparingMemory memory{dynamic_shared_base()};
    // The first chunks come last, and so are still in L2 when the scan begins.
    const PreparingTask task(parameters, gridDim.x - 1 - blockIdx.x);
    wait_for_previous_kernel();
    allow_next_kernel();
    if (blockIdx.x == 0) return list_segments(work, parameters.chunking, memory.base);

    const u32 sequence = sequence_of_record(work, task.record);
    const Span span = global_span(work, sequence);
    const u32 chunk = task.record - first_record(sequence, span);
    if (chunk >= ceil_div(span.count, CHUNK)) return;
    prepare_chunk<Config>(parameters, memory, task, sequence, span.after(chunk * CHUNK));
}
