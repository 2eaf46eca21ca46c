// The tiles of a persistent block that gathers: first those dealt whole, then its share of the split sequences.
//
// As in stream-K, the steps of all split tiles lie end to end, and each team of blocks takes an equal stretch. The
// blocks of a team take neighbouring tiles over the same keys, which they then find in L2. Every block derives
// its stretch from the lengths, so the host plans nothing.
#pragma once
#include "attention/dealing.cuh"
#include "attention/parts.cuh"
#include "common/warp_scan.cuh"

template <class Config> struct Schedule {
    using Of = Tiles<Config>;
    static constexpr u32 WARPS = Config::threads / WARP_SIZE, NO_MORE = ~0u;
    // Shared memory for `of`, and for a stored schedule.
    static constexpr u32 SCRATCH_BYTES = (WARPS + 1) * sizeof(int4), BYTES = 2 * sizeof(int4);

    u32 dealt_step;
    // A team's steps, and what starting a tile counts as.
    u32 quota, overhead;
    // The rest of this block's stretch.
    u32 at, end;
    // A sequence that starts at `base`, no later than `at`.
    u32 sequence, base;

    // A split sequence takes rounds of a team's tiles, all through the same keys.
    struct Span { u32 tiles, rounds, first_step, steps; };

    static DEVICE Span span_of(const Work& work, const Sequence& sequence) {
        Span span{Of::count(work, sequence.queries.count)};
        span.rounds = Of::is_split(work, sequence) ? ceil_div(span.tiles * work.heads, work.split.team) : 0;
        span.first_step = u32(Of::window_start(work, Of::reach_of(work, sequence, 0))) / Config::tile_keys;
        u32 end = clamp(Of::reach_of(work, sequence, sequence.queries.count - 1), 0, sequence.keys.count);
        span.steps = larger(ceil_div(end, Config::tile_keys), span.first_step + 1) - span.first_step;
        return span;
    }

    // Rounds of equal length are cut at the same places, or not at all, unless that idles too many teams.
    DEVICE void choose_quota(const Split& split, u32 steps, u32 rounds, bool are_equal) {
        overhead = split.overhead;
        quota = larger(ceil_div(steps + rounds * overhead, split.teams), split.least_steps + overhead);
        if (!are_equal) return;
        u32 length = steps / rounds, limit = quota + quota / 24 + split.tolerance;
        u32 part = larger(ceil_div(length, larger(split.teams.value / rounds, 1u)), smaller(split.least_steps, length));
        u32 run = ceil_div(rounds, split.teams);
        if (run * (part + overhead) > limit) return;
        quota = run * part;
        overhead = round_up(length, part) - length;
    }

    // What one thread's sequences come to. The schedule follows from these alone.
    struct Tally {
        u32 steps = 0, rounds = 0, shortest = ~0u, longest = 0;

        DEVICE bool differs_from(const Tally& other) const {
            return steps != other.steps || rounds != other.rounds || shortest != other.shortest
                   || longest != other.longest;
        }
    };

    static DEVICE u32 first_sequence(const Work& work, u32 thread) {
        return smaller(thread * ceil_div(work.sequences, Config::threads), work.sequences);
    }

    template <class Volatility> static DEVICE Tally tally(const Work& work) {
        Tally own;
        NO_UNROLL for (u32 index = first_sequence(work, threadIdx.x); index < first_sequence(work, threadIdx.x + 1);
                       ++index) {
            Span span = span_of(work, Of::template sequence<Volatility>(work, index));
            own.steps += span.rounds * span.steps;
            own.rounds += span.rounds;
            if (span.rounds > 0) own.shortest = smaller(own.shortest, span.steps);
            // A dealt sequence is longer than any.
            if (span.tiles > 0) own.longest = larger(own.longest, span.rounds > 0 ? span.steps : NO_MORE);
        }
        return own;
    }

    // The whole block calls this.
    static DEVICE Schedule of(const Work& work, Tally own, u32 scratch) {
        Schedule schedule{};
        auto [steps, rounds, shortest, longest] = own;
        u32 steps_before = running_sum(steps), rounds_before = running_sum(rounds), warp = warp_index();
        shortest = __reduce_min_sync(ALL_LANES, shortest);
        longest = __reduce_max_sync(ALL_LANES, longest);
        if (lane_index() == WARP_SIZE - 1)
            store_shared(scratch + warp * sizeof(int4), steps_before, rounds_before, shortest, longest);
        __syncthreads();

        steps_before -= steps;
        rounds_before -= rounds;
        u32 all_steps = 0, all_rounds = 0;
        UNROLL for (u32 other = 0; other < WARPS; ++other) {
            int4 sums = load_shared_i32x4(scratch + other * sizeof(int4));
            all_steps += sums.x;
            all_rounds += sums.y;
            steps_before += other < warp ? sums.x : 0;
            rounds_before += other < warp ? sums.y : 0;
            shortest = smaller<u32>(shortest, sums.z);
            longest = larger<u32>(longest, sums.w);
        }
        schedule.dealt_step = longest == NO_MORE ? 0 : NO_MORE;
        schedule.choose_quota(work.split, all_steps, all_rounds, all_rounds > 0 && shortest == longest);
        u32 total = all_steps + all_rounds * schedule.overhead, base = steps_before + rounds_before * schedule.overhead;
        schedule.at = smaller<u64>(u64(blockIdx.x / work.split.team) * schedule.quota, total);
        schedule.end = smaller(schedule.at + schedule.quota, total);
        u32 found = scratch + WARPS * sizeof(int4);
        if (schedule.at - base < steps + rounds * schedule.overhead)
            store_shared(found, first_sequence(work, threadIdx.x), base, 0, 0);
        __syncthreads();
        int4 start = load_shared_i32x4(found);
        schedule.sequence = start.x;
        schedule.base = start.y;
        return schedule;
    }

    // One thread, which goes on to be the `next` that writes notes, first marks the block's slots as unused.
    static DEVICE void clear_notes(const Work& work) {
        if (work.split.teams.value == 0) return;
        UNROLL for (u32 slot = 0; slot < BLOCK_SLOTS; ++slot)
            PartNote{}.store(work.split, blockIdx.x * BLOCK_SLOTS + slot);
    }

    // A tile without rows follows the last.
    DEVICE QueryTile next(const Work& work, bool writes_notes) {
        QueryTile tile{};
        NO_UNROLL while (tile.rows == 0 && dealt_step != NO_MORE && Dealing<Config>::has_step(work, dealt_step))
            tile = Dealing<Config>::tile_at(work, dealt_step++);
        if (tile.rows == 0) tile = next_split(work, writes_notes);
        return tile;
    }

    template <class Volatility = Settled> DEVICE QueryTile next_split(const Work& work, bool writes_notes) {
        const Split& split = work.split;
        QueryTile tile{};
        NO_UNROLL while (tile.rows == 0 && at < end && sequence < work.sequences) {
            Sequence current = Of::template sequence<Volatility>(work, sequence);
            Span span = span_of(work, current);
            u32 length = span.steps + overhead, round = (at - base) / length, batch = sequence;
            u32 stop = base + (round + 1) * length, start = stop - span.steps;
            u32 from = larger(at, start), to = smaller(end, stop), member = blockIdx.x % split.team;
            if (round < span.rounds) at = to;
            if (round + 1 >= span.rounds) {
                base += span.rounds * length;
                ++sequence;
            }
            u32 index = round * split.team.value + member;
            if (round >= span.rounds || from >= to || index >= span.tiles * work.heads) continue;

            u32 head = index;
            if (span.tiles > 1) head /= span.tiles;
            tile = Of::tile(work, current, batch, head, index - head * span.tiles);
            if (from == start && to == stop) break;
            tile.key_begin = (span.first_step + from - start) * Config::tile_keys;
            i32 key_end = (span.first_step + to - start) * Config::tile_keys;
            tile.key_end = larger(smaller(tile.key_end, key_end), tile.key_begin + 1);
            tile.part = blockIdx.x * BLOCK_SLOTS + (from == start);
            if (writes_notes) {
                i32 first_team = start / quota;
                PartNote{tile.batch,
                         tile.head,
                         tile.token,
                         tile.phase,
                         tile.rows,
                         i32(first_team * split.team.value + member),
                         i32((stop - 1) / quota) - first_team + 1,
                         i32(blockIdx.x / split.team) - first_team}
                    .store(split, tile.part);
            }
        }
        return tile;
    }

    DEVICE void store(u32 address) const {
        store_shared(address, dealt_step, quota, overhead, at);
        store_shared(address + sizeof(int4), end, sequence, base, 0);
    }

    static DEVICE Schedule load(u32 address) {
        int4 a = load_shared_i32x4(address), b = load_shared_i32x4(address + sizeof(int4));
        return {u32(a.x), u32(a.y), u32(a.z), u32(a.w), u32(b.x), u32(b.y), u32(b.z)};
    }
};
