// Inclusive scans (prefix sums) across the lanes of a warp.
#pragma once
#include "common/types.cuh"

// Lane i gets the combination of lanes 0 to i.
template <class T> DEVICE T scan_lanes(T value, auto combine) {
    UNROLL for (u32 distance = 1; distance < WARP_SIZE; distance *= 2) {
        T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane_index() >= distance) value = combine(earlier, value);
    }
    return value;
}

template <class T> DEVICE T running_sum(T value) {
    return scan_lanes(value, [](T a, T b) { return a + b; });
}
template <class T> DEVICE T running_max(T value) {
    return scan_lanes(value, [](T a, T b) { return larger(a, b); });
}

template <class T> DEVICE T from_lane(T value, u32 lane) { return __shfl_sync(ALL_LANES, value, lane); }
template <class T> DEVICE T from_last_lane(T value) { return from_lane(value, WARP_SIZE - 1); }
