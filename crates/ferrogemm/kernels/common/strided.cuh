// Addresses in a stack of matrices. The struct `Strided` is generated from Rust.
#pragma once
#include "common/types.cuh"

DEVICE u64 byte_address(const Strided& stack, u32 batch, u32 row, u32 col) {
    return stack.address + batch * stack.batch_bytes + row * stack.row_bytes + col * stack.col_bytes;
}

template <class T> DEVICE T* global_pointer(u64 address) { return static_cast<T*>(__cvta_global_to_generic(address)); }

template <class T> DEVICE T& element(const Strided& stack, u32 batch, u32 row, u32 col) {
    return *global_pointer<T>(byte_address(stack, batch, row, col));
}
