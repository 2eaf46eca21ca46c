// Where one token's heads go, and how they are stored there. Scales have the bits of the quantize kernels.
#pragma once
#include "common/chunk.cuh"
#include "common/divisor.cuh"
#include "common/microscale.cuh"
#include "rope/rotary.cuh"

template <class Config, class Part> struct Target {
    using Stored = typename Part::Stored;
    using Element = typename Part::Element;
    using Scale = typename Part::Scale;
    static constexpr u32 PER_ELEMENT = VALUES_PER_ELEMENT<Stored>;
    GlobalMatrix<Element, Config::VECTORS> heads;
    u64 scales;

    // So many heads from `first` on, of the first token or slot.
    DEVICE Target(const PartView& view, u32 first, u32 count)
        : heads(decltype(heads)::of(view.target, 0, count, Part::SIZE / PER_ELEMENT)), scales(view.scales) {
        heads.address += first * heads.row_bytes;
    }

    // A result that is not a cache has a page for each token.
    DEVICE void move_to(const PartView& view, u32 page, u32 offset) {
        heads.address += page * view.target.batch_bytes + offset * view.slot_bytes;
        scales += page * view.target.batch_bytes + offset * view.scale_slot_bytes;
    }

    DEVICE void move_to_slot(const Parameters& parameters, const PartView& view, u32 slot) {
        move_to(view, slot / parameters.page_size, slot % parameters.page_size);
        if (slot == parameters.slot_count) heads.rows = 0;
    }

    // The whole warp calls it.
    template <class T> DEVICE void store(const PartView& view, u32 head, u32 col, const Chunk<T, CHUNK>& values) const {
        if constexpr (is_present<Scale>) {
            auto amax = Amax<T>::of(values.words);
            amax.template merge_lanes<Part::BLOCK / CHUNK>();
            const bool owns_scale = heads.contains(head, col / PER_ELEMENT) && col % Part::BLOCK == 0;
            Scale* own = global_pointer<Scale>(scales + col / Part::BLOCK * sizeof(Scale));
            if constexpr (is_same<Scale, f32>) {
                const BlockScale scale = BlockScale::of(amax, view.power_of_two);
                heads.store(head, col, Chunk<Stored, CHUNK>::rounded([&](u32 at) { return scale.apply(values[at]); }));
                if (owns_scale) *own = scale.scale;
            } else {
                const Microscale scale = Microscale::mx<Stored>(amax.value(), true);
                heads.store(head, col / PER_ELEMENT, scale.apply<Stored, CHUNK>([&](u32 at) { return values[at]; }));
                if (owns_scale) *own = {scale.bits};
            }
        } else if constexpr (Part::IS_CACHED) {
            const auto scaled = [&](u32 at) { return to_f32(values[at]) * view.inverse_scale; };
            heads.store(head, col, Chunk<Stored, CHUNK>::rounded(scaled));
        } else {
            heads.store(head, col, values);
        }
    }
};
