// The FP32 factor that NVFP4 may have for each matrix. It is at address zero if there is none.
#pragma once
#include "common/strided.cuh"

template <class Scale> DEVICE f32 read_tensor_scale(const Strided& of_tensor, u32 batch) {
    f32 scale = 1.0f;
    // With a constant `batch`, a plain read takes a pointer straight from the parameters. That can hang NVRTC.
    if (is_same<Scale, e4m3> && of_tensor.address != 0)
        asm volatile("ld.global.f32 %0, [%1];" : "=f"(scale) : "l"(byte_address(of_tensor, batch, 0, 0)) : "memory");
    return scale;
}
