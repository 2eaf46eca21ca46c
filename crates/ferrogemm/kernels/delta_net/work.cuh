// What all kernels of the gated delta net read from a `Work`, which is generated from Rust.
#pragma once
#include "common/chunk.cuh"

DEVICE bool is_given(const IndexView& view) { return view.address != 0; }

DEVICE i64 read_index(const IndexView& view, u32 row, u32 col = 0) {
    const u64 address = view.address + row * view.row_bytes + col * view.col_bytes;
    return view.is_i64 ? *global_pointer<i64>(address) : *global_pointer<i32>(address);
}

// A sequence's place along the axis of tokens.
struct Span {
    u32 first, count;

    DEVICE Span after(u32 tokens) const { return {first + tokens, count - tokens}; }
};

DEVICE u32 read_offset(const Work& work, u32 index) {
    return clamp<i64>(read_index(work.offsets, index), 0, work.tokens);
}

DEVICE Span span_of(const Work& work, u32 sequence) {
    Span span{0, work.tokens};
    if (is_given(work.offsets)) {
        span.first = read_offset(work, sequence);
        span.count = larger(read_offset(work, sequence + 1), span.first) - span.first;
    }
    return span;
}

// One head's tokens, from `first`.
template <class T, bool VECTORS>
DEVICE GlobalMatrix<T, VECTORS> tokens_of(const TokenView& view, u32 sequence, u32 head, Span span, u32 cols) {
    const u64 address = byte_address(view.heads, head, span.first, 0) + sequence * view.sequence_bytes;
    return {address, view.heads.row_bytes, view.heads.col_bytes, span.count, cols};
}

// For a slot outside the pool it has no rows, and so reads as zeros and is not written.
template <u32 SIZE, bool VECTORS>
DEVICE GlobalMatrix<f32, VECTORS> state_of(const PoolView& pool, u32 sequence, u32 head, u32 step = 0) {
    const u64 slot = is_given(pool.indices) ? read_index(pool.indices, sequence, step) : sequence;
    const u64 address = byte_address(pool.heads, head, 0, 0) + slot * pool.slot_bytes + step * pool.step_bytes;
    return {address, pool.heads.row_bytes, pool.heads.col_bytes, slot < pool.slots ? SIZE : 0, SIZE};
}

// Loading and converting are apart, so that all of a token's loads are in flight together.
DEVICE u32 load_gate(const GateView& view, u32 sequence, u32 head, u32 token) {
    const u64 address =
        view.address + sequence * view.sequence_bytes + head * view.head_bytes + token * view.token_bytes;
    return view.is_f32 ? *global_pointer<u32>(address) : *global_pointer<u16>(address);
}

DEVICE f32 gate_to_f32(const GateView& view, u32 bits) {
    return view.is_f32 ? __uint_as_float(bits) : view.is_f16 ? to_f32(f16{u16(bits)}) : to_f32(bf16{u16(bits)});
}

struct Gates { f32 log_decay, beta; };

struct StoredGates {
    u32 decay = 0, beta = 0, a_log = 0, dt_bias = 0;

    DEVICE void load(const Work& work, u32 sequence, u32 head, u32 token) {
        decay = load_gate(work.decay, sequence, head, token);
        beta = load_gate(work.beta, sequence, head, token);
        if (work.has_raw_gates) {
            a_log = load_gate(work.a_log, 0, head, 0);
            dt_bias = load_gate(work.dt_bias, 0, head, 0);
        }
    }

    DEVICE Gates ready(const Work& work) const {
        Gates gates{gate_to_f32(work.decay, decay), gate_to_f32(work.beta, beta)};
        if (work.has_raw_gates) {
            const f32 x = gates.log_decay + gate_to_f32(work.dt_bias, dt_bias);
            const f32 softplus = fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
            gates.log_decay = -expf(gate_to_f32(work.a_log, a_log)) * softplus;
            gates.beta = __fdividef(1.0f, 1.0f + expf(-gates.beta));
        }
        return gates;
    }
};

// What a query or key with this sum of squares is multiplied by.
DEVICE f32 norm_factor(const Work& work, f32 squares) {
    return work.normalizes ? rsqrtf(squares + work.norm_epsilon) : 1.0f;
}
