// Merges the parts of split tiles, in a fixed order. For each part, a row of blocks takes an equal share of the
// tile's results, so a tile with many parts is merged by many blocks.
#pragma once
#include "attention/merged.cuh"
#include "ptx/dependent_launch.cuh"

template <class Config> DEVICE void merge_share(const Work& work, const PartNote& note) {
    constexpr u32 ROW_UNITS = Config::value_size / 4, BATCH = 4;
    const Split& split = work.split;
    u32 units = note.rows * ROW_UNITS, share = round_up(ceil_div(units, note.parts * gridDim.y), 2u);
    u32 first = (note.index * gridDim.y + blockIdx.y) * share, end = smaller(first + share, units);
    // With few units and many parts, several lanes take turns at the parts of one unit.
    u32 shift = 31 - __clz(clamp<u32>(Config::threads / share, 1, smaller<u32>(note.parts, WARP_SIZE)));
    u32 lanes = 1 << shift, width = WARP_SIZE >> shift, own_turn = lane_index() / width;
    NO_UNROLL for (u32 start = first + warp_index() * width; start < end; start += Config::threads >> shift) {
        u32 unit = start + lane_index() % width, row = smaller(unit, end - 1) / ROW_UNITS, col = unit % ROW_UNITS * 4;
        Merged merged;
        // Loads are made side by side, and repeat the last part rather than pass it.
        auto add = [&]<u32 COUNT>(u32 first_part) {
            Merged batch[COUNT];
            UNROLL for (u32 i = 0; i < COUNT; ++i) {
                u32 slot = note.slot_of(split, smaller<u32>(first_part + i * lanes, note.parts - 1));
                float2 softmax = *part_softmax(split, slot, row);
                float4 totals = *global_pointer<float4>(part_totals<Config>(split, slot, row) + col * sizeof(f32));
                batch[i] = {softmax.x, softmax.y, {totals.x, totals.y, totals.z, totals.w}};
            }
            merged.add(batch, i32(note.parts - first_part + lanes - 1) >> shift, work.log2_scale);
        };
        if (note.parts <= 2 * lanes) add.template operator()<2>(own_turn);
        else NO_UNROLL
            for (u32 part = 0; part < note.parts; part += BATCH * lanes)
                add.template operator()<BATCH>(part + own_turn);
        if (lanes > 1) merged.join_lanes(width, work.log2_scale);
        QueryTile tile{note.batch, note.head, note.token, note.phase};
        tile.part = WHOLE;
        if (unit < end && own_turn == 0) merged.template store<Config>(work, tile, row, col);
        __syncwarp();
    }
}

template <class Config> DEVICE void merge_attention(const Parameters& parameters) {
    const Work& work = parameters.work;
    // The next kernel may then start up as the blocks of the previous one end.
    allow_next_kernel();
    wait_for_previous_kernel();
    static_assert(BLOCK_SLOTS == 2);
    PartNote note = PartNote::load(work.split, 2 * blockIdx.x), second = PartNote::load(work.split, 2 * blockIdx.x + 1);
    NO_UNROLL for (u32 slot = 0; slot < BLOCK_SLOTS; ++slot, note = second)
        if (note.parts > 0) merge_share<Config>(work, note);
}
