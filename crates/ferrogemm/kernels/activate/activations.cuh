// What an MLP does between its products. `ops/activate/activation.rs` has the same formulas with exact functions.
// Each rounding is spelled out, so that all kernels with one activation give the same bits.
#pragma once
#include "common/swiglu.cuh"

struct SwiGlu {
    static DEVICE f32 of(f32 gate, f32 up, const Betas&) { return swiglu(gate, up); }
};

struct SwiGluOai {
    static DEVICE f32 of(f32 gate, f32 up, const Betas&) {
        return __fmul_rn(__fmul_rn(gate, sigmoid(__fmul_rn(gate, 1.702f))), __fadd_rn(up, 1.0f));
    }
};

struct GeGlu {
    static DEVICE f32 of(f32 gate, f32 up, const Betas&) {
        constexpr f32 ROOT_OF_HALF = 0.70710678f;
        return __fmul_rn(__fmul_rn(gate, __fmaf_rn(erff(__fmul_rn(gate, ROOT_OF_HALF)), 0.5f, 0.5f)), up);
    }
};

// (1 + tanh(x)) / 2 is sigmoid(2 x).
struct GeGluTanh {
    static DEVICE f32 of(f32 gate, f32 up, const Betas&) {
        constexpr f32 LINEAR = 2 * 0.79788456f, CUBIC = LINEAR * 0.044715f;
        const f32 inner = __fmul_rn(gate, __fmaf_rn(__fmul_rn(gate, gate), CUBIC, LINEAR));
        return __fmul_rn(__fmul_rn(gate, sigmoid(inner)), up);
    }
};

struct Relu2 {
    static DEVICE f32 of(f32, f32 up, const Betas&) { return up < 0 ? 0 : __fmul_rn(up, up); }
};

struct Situ {
    // The hardware's own tanh has only eleven good bits.
    static DEVICE f32 bounded(f32 value, f32 beta) { return __fmul_rn(beta, tanhf(__fmul_rn(value, __frcp_rn(beta)))); }

    static DEVICE f32 of(f32 gate, f32 up, const Betas& betas) {
        return __fmul_rn(__fmul_rn(bounded(gate, betas.gate), sigmoid(gate)), bounded(up, betas.up));
    }
};
