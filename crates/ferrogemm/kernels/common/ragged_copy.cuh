// The end of a tensor, where it lies inside a vector or a word. A short `cp.async` reads only its live bytes, but
// memcheck holds it to its full size, so there the bytes pass through registers.
#pragma once
#include "common/strided.cuh"
#include "ptx/shared.cuh"

// Fills `BYTES` aligned bytes with the first `live_bytes` of the source and then zeros. These are ordinary stores.
template <u32 BYTES> DEVICE void copy_through_registers(u32 address, u64 global_address, u32 live_bytes) {
    NO_UNROLL for (u32 first = 0; first < BYTES; first += sizeof(u32)) {
        u32 word = 0;
        UNROLL for (u32 byte = 0; byte < sizeof(u32); ++byte)
            if (first + byte < live_bytes) word |= u32(*global_pointer<u8>(global_address + first + byte)) << 8 * byte;
        store_shared(address + first, word);
    }
}
