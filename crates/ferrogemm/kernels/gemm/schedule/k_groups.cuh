// The schedule of a K-grouped GEMM: a batch of products that each take their own part of K. A table from
// `gemm/pre_pass/k_group_table.cuh` gives each a pair of tensor maps that end where it ends, so TMA fills its
// tail with zeros.
#pragma once
#include "common/strided.cuh"
#include "ptx/dependent_launch.cuh"
#include "ptx/tensor_map.cuh"
#include "gemm/schedule/dense.cuh"

template <class Config> struct KGroupSchedule : DenseSchedule<Config> {
    static DEVICE const KGroup& group_of(const Parameters& parameters, const Tile& tile) {
        return global_pointer<KGroup>(parameters.k_groups)[u32(tile.out_batch)];
    }

    template <class Turns = RoundRobin<Config>>
    static DEVICE void for_each_tile(const Parameters& parameters, auto emit, Turns&& turns = {}) {
        wait_for_previous_kernel();
        auto emit_with_depth = [&](Tile tile) {
            const KGroup& group = group_of(parameters, tile);
            // The scales are a stack whose matrices start one block apart.
            tile.a_batch = tile.b_batch = group.first_block;
            tile.k_count = group.k_stages;
            if (tile.k_count > 0 || !Config::adds_to_output) emit(tile);
        };
        DenseSchedule<Config>::for_each_tile(parameters, emit_with_depth, turns);
    }

    // Used by the producer warp that loads operands.
    struct OperandMaps {
        i32 acquired = -1;

        DEVICE MapPair of(const Parameters& parameters, const Tile& tile) {
            const KGroup& group = group_of(parameters, tile);
            if (tile.out_batch != acquired) {
                wait_for_previous_kernel();
                acquire_map(&group.a_map);
                acquire_map(&group.b_map);
                acquired = tile.out_batch;
            }
            return {&group.a_map, &group.b_map};
        }
    };
};
