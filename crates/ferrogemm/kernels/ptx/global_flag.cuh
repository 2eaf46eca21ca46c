// A signal from one block to another, in scratch memory that nobody has to clear first. A flag is raised if it
// holds one particular word, and whoever waits for it lowers it again, so that word is never left behind.
#pragma once
#include "common/types.cuh"

struct GlobalFlag {
    static constexpr u32 BYTES = 8;
    // NaNs that no operation makes, in any float format of 16 or 32 bits, and no plausible index or address.
    static constexpr u64 RAISED = 0xff93'7fa5'ffb1'7f8dull;
    u64 address;

    // Releases what this thread has written or seen.
    DEVICE void raise() const {
        asm volatile("st.release.gpu.global.b64 [%0], %1;" : : "l"(address), "l"(RAISED) : "memory");
    }

    DEVICE void lower() const { asm volatile("st.relaxed.gpu.global.b64 [%0], 0;" : : "l"(address) : "memory"); }

    // Orders nothing.
    DEVICE bool is_raised() const {
        u64 word;
        asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
        return word == RAISED;
    }

    // The whole warp calls this, and each lane may have a flag of its own.
    DEVICE void wait() const {
        // clang-format off
        asm volatile("{ .reg .pred p; .reg .b64 word, limit, now;\n"
#ifdef FERROGEMM_BOUNDED_WAITS
                     "mov.u64 limit, %%globaltimer; add.u64 limit, limit, 8000000000;\n"
                     "RETRY: mov.u64 now, %%globaltimer; setp.gt.u64 p, now, limit; @p trap;\n"
#else
                     "RETRY:\n"
#endif
                     "ld.acquire.gpu.global.b64 word, [%0]; setp.eq.b64 p, word, %1;\n"
                     "vote.sync.all.pred p, p, 0xffffffff; @!p bra.uni RETRY; }"
                     :
                     : "l"(address), "l"(RAISED)
                     : "memory");
        // clang-format on
        __syncwarp();
    }
};
