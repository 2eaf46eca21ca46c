// Exchanges among four neighbouring lanes.
#pragma once
#include "common/types.cuh"

constexpr u32 QUAD = 4;

// Word i of the quad's lane j becomes word j of its lane i. The whole warp calls it.
DEVICE void transpose_quad(u32 (&words)[QUAD], u32 lane) {
    UNROLL for (u32 distance = 1; distance < QUAD; distance *= 2) {
        UNROLL for (u32 low = 0; low < QUAD; ++low) {
            if (low & distance) continue;
            const bool is_high = lane & distance;
            const u32 received = __shfl_xor_sync(ALL_LANES, is_high ? words[low] : words[low + distance], distance);
            words[low] = is_high ? received : words[low];
            words[low + distance] = is_high ? words[low + distance] : received;
        }
    }
}
