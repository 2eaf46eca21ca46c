// TMA descriptors (tensor maps) that a kernel writes to global memory for a later one.
#pragma once
#include "common/types.cuh"

// Gives a map of one matrix another place and size. Its columns are the contiguous axis.
DEVICE void retarget_map(TensorMap* map, u64 address, u32 rows, u32 cols, u64 row_bytes) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 5
    // These compilers count a stride in units of 16 bytes.
    row_bytes /= 16;
#endif
    u64 place = __cvta_generic_to_global(map);
    asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;"
                 :
                 : "l"(place), "l"(address)
                 : "memory");
    asm volatile("tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 0, %1;"
                 :
                 : "l"(place), "r"(cols)
                 : "memory");
    asm volatile("tensormap.replace.tile.global_dim.global.b1024.b32 [%0], 1, %1;"
                 :
                 : "l"(place), "r"(rows)
                 : "memory");
    asm volatile("tensormap.replace.tile.global_stride.global.b1024.b64 [%0], 0, %1;"
                 :
                 : "l"(place), "l"(row_bytes)
                 : "memory");
}

DEVICE void release_maps() { asm volatile("fence.proxy.tensormap::generic.release.gpu;" : : : "memory"); }

// TMA may have cached what an earlier call left at the same address.
DEVICE void acquire_map(const TensorMap* map) {
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" : : "l"(map) : "memory");
}
