// What the scan's loaders and consumers share: a block's task, and the ring of stages.
#pragma once
#include "common/ring.cuh"
#include "delta_net/segments.cuh"

template <class Config> struct ScanStages {
    static constexpr u32 KEY_BYTES = Config::SIZE / PANEL_COLS * PANEL_BYTES,
                         VALUE_BYTES = Config::GROUPS * PANEL_BYTES;
    static constexpr u32 BYTES = 2 * KEY_BYTES + VALUE_BYTES + Bands::BYTES;
    static constexpr u32 FACTORS = Config::STAGES * BYTES, BARRIERS = FACTORS + Config::STAGES * Factors::BYTES;
    static_assert(BARRIERS + Ring<Config::STAGES>::BYTES <= Config::SHARED_BYTES);
    u32 base;
    Ring<Config::STAGES> ring;

    DEVICE explicit ScanStages(u32 base) : base(base), ring{base + BARRIERS} {}

    // A transition lies here too, as one chunk of keys for each 64 of its rows.
    DEVICE u32 keys() const { return base + ring.slot * BYTES; }
    DEVICE u32 queries() const { return keys() + KEY_BYTES; }
    // The results take their place.
    DEVICE u32 values() const { return keys() + 2 * KEY_BYTES; }
    DEVICE u32 band(u32 index) const { return values() + VALUE_BYTES + index * Bands::BAND_BYTES; }
    DEVICE u32 factors() const { return base + FACTORS + ring.slot * Factors::BYTES; }

    // No load ever overwrites these. The portable products skip them.
    DEVICE void zero_above_diagonals() const {
        const u32 at = threadIdx.x * VECTOR_BYTES;
        static_assert(Bands::zero_bytes(CHUNK_PIECES - 1) <= 2 * GROUP_THREADS * VECTOR_BYTES);
        UNROLL for (u32 stage = 0; stage < Config::STAGES; ++stage) UNROLL
            for (u32 index = 1; index < CHUNK_PIECES; ++index)
                if (at < Bands::zero_bytes(index)) store_shared(band(index) + stage * BYTES + at, 0, 0, 0, 0);
    }
};

// A segment turns any state S into S Transition + Local. Its summary holds those two.
//
// A first segment knows its S, so its Local is all of that sum. A last one needs no summary, and its Local keeps the
// sequence's initial state, which the pool may lose before the first segment's block has read it.
template <u32 SIZE> struct Summary {
    static constexpr u32 LOCAL_BYTES = SIZE * SIZE * sizeof(f32), TRANSITION_BYTES = SIZE * SIZE * 2;
    static_assert(LOCAL_BYTES + TRANSITION_BYTES == Chunked::SUMMARY_BYTES);
    u64 address;

    DEVICE Summary(const Parameters& parameters, u32 entry, u32 head)
        : address(parameters.chunking.summaries
                  + (u64(entry) * parameters.work.value_heads + head) * Chunked::SUMMARY_BYTES) {}

    // In the order of the threads that hold it.
    DEVICE u64 local() const { return address; }
    // As it lies in shared memory.
    DEVICE u64 transition() const { return address + LOCAL_BYTES; }
};

template <class Config> struct ScanTask {
    static constexpr u32 ROWS = Config::GROUPS * MMA_ROWS, STATE_PARTS = Config::SIZE / ROWS;
    u32 entry, head, first_row;
    // A transition is the state that grows from the identity, with all values zero.
    bool finds_transition;
    Segment segment;

    DEVICE ScanTask(const Parameters& parameters, u32 block) {
        const u32 heads = parameters.work.value_heads, part = block % Config::PARTS;
        entry = block / Config::PARTS / heads;
        head = block / Config::PARTS % heads;
        first_row = part % STATE_PARTS * ROWS;
        finds_transition = Config::SUMMARIZES && part >= STATE_PARTS;
        Segment found{0, {}, 0, 0, 1};
        if constexpr (Config::OVERLAPS) found.span = span_of(parameters.work, 0);
        else found = Segment::at(parameters.chunking, entry);
        segment = {uniform(found.sequence),
                   {uniform(found.span.first), uniform(found.span.count)},
                   uniform(found.record),
                   uniform(found.number),
                   uniform(found.count)};
    }

    DEVICE Record record(const Parameters& parameters, u32 chunk) const {
        return {parameters, segment.record + chunk, head};
    }

    DEVICE bool is_idle() const {
        return Config::SUMMARIZES ? segment.is_last() || (finds_transition && segment.number == 0) : segment.count == 0;
    }

    // From the chunk's first token to the segment's end.
    DEVICE Span chunk(u32 index) const { return segment.span.after(index * CHUNK); }
    DEVICE u32 chunks() const { return ceil_div(segment.span.count, CHUNK); }
    // Those of the segments between the first and this one. They pass through the ring before the chunks.
    DEVICE u32 transitions() const { return Config::SUMMARIZES || segment.number == 0 ? 0 : segment.number - 1; }

    DEVICE Summary<Config::SIZE> summary(const Parameters& parameters, u32 number) const {
        return {parameters, entry - segment.number + number, head};
    }
};
