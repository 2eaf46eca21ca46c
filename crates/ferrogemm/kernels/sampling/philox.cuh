// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
#pragma once
#include "common/types.cuh"

// Two uniform fractions of 2^64.
struct Fractions { u64 first, second; };

DEVICE Fractions random_fractions(u64 seed, u64 counter, u32 attempt) {
    u64 low = counter, high = attempt;
    u32 keys[2] = {u32(seed), u32(seed >> 32)};
    UNROLL for (u32 round = 0; round < 10; ++round) {
        const u64 of_low = u64(u32(low)) * 0xd2511f53, of_high = u64(u32(high)) * 0xcd9e8d57;
        low = of_high << 32 | (u32(of_high >> 32) ^ u32(low >> 32) ^ keys[0]);
        high = of_low << 32 | (u32(of_low >> 32) ^ u32(high >> 32) ^ keys[1]);
        keys[0] += 0x9e3779b9, keys[1] += 0xbb67ae85;
    }
    return {low, high};
}

DEVICE u64 fraction_of(u64 whole, u64 fraction) { return __umul64hi(whole, fraction); }
