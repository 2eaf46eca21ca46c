// Programmatic dependent launch (PDL). Both calls do nothing in an ordinary launch, which is the only kind
// before Hopper.
#pragma once
#include "common/types.cuh"

// Every thread that touches global memory calls this first: the previous kernel may still be running.
DEVICE void wait_for_previous_kernel() {
    if constexpr (FERROGEMM_ARCH >= 900) asm volatile("griddepcontrol.wait;" : : : "memory");
}

// Lets the next kernel start up, once every block has called this or ended.
DEVICE void allow_next_kernel() {
    if constexpr (FERROGEMM_ARCH >= 900) asm volatile("griddepcontrol.launch_dependents;");
}

// For kernels that are all latency, before their wait. The next one then sets up while the previous one still runs,
// and its own wait covers both. Larger grids would pile up on some multiprocessors. Never call it between a
// sort and a product that reads its groups as settled.
template <u32 MOST_BLOCKS = 32> DEVICE void allow_next_kernel_if_small() {
    if (gridDim.x * gridDim.y * gridDim.z <= MOST_BLOCKS) allow_next_kernel();
}
