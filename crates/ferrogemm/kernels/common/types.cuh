// The vocabulary of all kernels, in place of the toolkit's headers.
#pragma once

// The instructions that kernels may use. It is set lower to run an older card's code on a newer one.
#ifndef FERROGEMM_ARCH
#define FERROGEMM_ARCH __CUDA_ARCH__
#endif

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;

struct e4m3 { u8 bits; };
struct e5m2 { u8 bits; };
struct e8m0 { u8 bits; };
// Two FP4 values, the first in the low half.
struct e2m1x2 { u8 bits; };
// Two INT4 codes, likewise.
struct i4x2 { u8 bits; };
struct bf16 { u16 bits; };
struct f16 { u16 bits; };

// Stands for the element type of a tensor that a kernel does not have.
struct Absent {};

struct alignas(128) TensorMap { u8 opaque[128]; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_present = !is_same<T, Absent>;

constexpr u32 WARP_SIZE = 32;
constexpr u32 ALL_LANES = 0xffffffff;

template <class T> DEVICE constexpr T ceil_div(T value, T step) { return (value + step - 1) / step; }
template <class T> DEVICE constexpr T round_up(T value, T step) { return ceil_div(value, step) * step; }
template <class T> DEVICE constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T larger(T a, T b) { return a > b ? a : b; }
template <class T> DEVICE constexpr T clamp(T value, T low, T high) { return larger(low, smaller(value, high)); }

DEVICE u32 lane_index() { return threadIdx.x % WARP_SIZE; }

// Tells the compiler that all lanes agree, so that it can use uniform registers and branches.
template <class T> DEVICE T uniform(T value) { return __shfl_sync(ALL_LANES, value, 0); }

// Passed through a shuffle, a lane's value stays in a register. Else the assembler derives it anew for every use.
DEVICE u32 kept(u32 value) { return __shfl_sync(ALL_LANES, value, lane_index()); }

DEVICE u32 warp_index() { return uniform(threadIdx.x / WARP_SIZE); }
