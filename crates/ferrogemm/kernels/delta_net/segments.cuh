// How sequences are divided into chunks and segments. Offsets are on the device, so that happens here.
#pragma once
#include "delta_net/record.cuh"

// A sequence's place among the tokens of all.
DEVICE Span global_span(const Work& work, u32 sequence) {
    Span span = span_of(work, sequence);
    if (!is_given(work.offsets)) span.first = sequence * work.tokens;
    return span;
}

// One spare record for each sequence makes this a formula, where dense numbers would need a prefix sum.
DEVICE u32 first_record(u32 sequence, Span span) { return span.first / CHUNK + sequence; }

// The last sequence whose records begin at or before this one. The whole warp searches.
DEVICE u32 sequence_of_record(const Work& work, u32 record) {
    u32 low = 0;
    for (u32 count = work.sequences; count > 1;) {
        const u32 step = ceil_div(count, WARP_SIZE), ahead = lane_index() * step;
        const bool has_begun = ahead < count && first_record(low + ahead, global_span(work, low + ahead)) <= record;
        const u32 skipped = (WARP_SIZE - 1 - __clz(__ballot_sync(ALL_LANES, has_begun) | 1)) * step;
        low += skipped;
        count = smaller(step, count - skipped);
    }
    return low;
}

// A run of one sequence's chunks, which one block takes in order.
struct alignas(16) Segment {
    u32 sequence;
    Span span;
    u32 record;
    // It is one of `count` neighbours in the list. An unused entry has a count of zero.
    u32 number, count;

    DEVICE bool is_last() const { return number + 1 >= count; }

    static DEVICE Segment& at(const Chunking& chunking, u32 entry) {
        return *global_pointer<Segment>(chunking.segments + entry * sizeof(Segment));
    }
};
static_assert(sizeof(Segment) == Chunked::SEGMENT_BYTES);

DEVICE u32 segments_of(const Chunking& chunking, u32 tokens) {
    const u32 chunks = ceil_div(tokens, CHUNK);
    return chunks > chunking.uncut_chunks ? ceil_div(chunks, chunking.segment_chunks) : 1;
}

// Lists the longest sequences first, so that none of them starts late. That also puts all cut ones at the front.
DEVICE void list_segments(const Work& work, const Chunking& chunking, u32 shared) {
    const bool sorts = work.sequences <= Chunked::MOST_SORTED;
    for (u32 entry = threadIdx.x; entry < chunking.segment_count; entry += GROUP_THREADS)
        Segment::at(chunking, entry) = {};
    for (u32 sequence = threadIdx.x; sorts && sequence < work.sequences; sequence += GROUP_THREADS) {
        const u32 tokens = span_of(work, sequence).count;
        store_shared_u64(shared + sequence * sizeof(u64), u64(segments_of(chunking, tokens)) << 32 | tokens);
    }
    __syncthreads();
    for (u32 sequence = threadIdx.x; sequence < work.sequences; sequence += GROUP_THREADS) {
        const Span span = global_span(work, sequence);
        const u32 count = segments_of(chunking, span.count);
        u32 entry = sorts ? 0 : sequence;
        for (u32 other = 0; sorts && other < work.sequences; ++other) {
            const u64 noted = load_shared_u64(shared + other * sizeof(u64));
            if (u32(noted) + (other < sequence) > span.count) entry += noted >> 32;
        }
        // Only offsets that go backwards can ask for more.
        if (entry + count
            > (count > 1 ? smaller(chunking.summary_count, chunking.segment_count) : chunking.segment_count))
            continue;
        NO_UNROLL for (u32 number = 0; number < count; ++number) {
            const u32 chunk = number * chunking.segment_chunks, done = chunk * CHUNK;
            const u32 tokens = number + 1 < count ? chunking.segment_chunks * CHUNK : span.count - done;
            Segment::at(chunking, entry + number) = {
                sequence, {span.first + done, tokens}, first_record(sequence, span) + chunk, number, count};
        }
    }
}
