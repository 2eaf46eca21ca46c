// Division by a run-time constant, of numbers below 2^31. The struct `Divisor` is generated from Rust.
#pragma once
#include "common/types.cuh"

DEVICE u32 operator/(u32 number, const Divisor& divisor) { return __umul64hi(2 * number, divisor.reciprocal); }
DEVICE u32 operator%(u32 number, const Divisor& divisor) { return number - number / divisor * divisor.value; }
DEVICE u32 ceil_div(u32 number, const Divisor& divisor) { return (number + divisor.value - 1) / divisor; }
