// The order of a row's tokens, as integers: the higher score comes first, and then the lower id.
#pragma once
#include "common/types.cuh"

using Key = u64;

DEVICE f32 infinity() { return __uint_as_float(0x7f800000); }

// Has the order of the floats, with both zeros as one. NaN lies outside the infinities.
DEVICE u32 code_of(f32 score) {
    const u32 bits = __float_as_uint(score);
    return i32(bits) < 0 ? -bits : bits | 0x80000000;
}

DEVICE Key key_of(f32 score, u32 token) { return Key(code_of(score)) << 32 | ~token; }
DEVICE u32 token_of(Key key) { return ~u32(key); }

DEVICE f32 score_of(Key key) {
    const u32 code = key >> 32;
    return __uint_as_float(i32(code) < 0 ? code ^ 0x80000000 : -code);
}

// Whether the token's key is `floor` or more. That of a NaN never is.
DEVICE bool reaches(f32 score, u32 token, Key floor) {
    return (score > score_of(floor)) | ((score == score_of(floor)) & (token <= token_of(floor)));
}
