// SwiGLU, the activation of an expert. `ops/activate/activation.rs` has the same formula with exact functions.
#pragma once
#include "common/types.cuh"

// Keeps NaN, which `fminf` and `fmaxf` would drop.
DEVICE void clamp_gate_and_up(f32& gate, f32& up, f32 limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(limit));
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(up) : "f"(-limit));
}

DEVICE f32 sigmoid(f32 value) {
    constexpr f32 LOG2_E = 1.44269504f;
    f32 exponential, reciprocal;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(exponential) : "f"(__fmul_rn(value, -LOG2_E)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(__fadd_rn(1.0f, exponential)));
    return reciprocal;
}

DEVICE f32 swiglu(f32 gate, f32 up) { return __fmul_rn(__fmul_rn(gate, sigmoid(gate)), up); }
