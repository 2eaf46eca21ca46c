//! What the attention kernels are told.

use super::job::Heads;
use crate::cuda::tensor_map::TensorMap;
use crate::jit::kernel_struct;
use crate::kernel::divisor::Divisor;
use crate::kernel::page_list::{IndexRow, PageList};

kernel_struct! {
    pub(crate) struct HeadsView {
        address: u64,
        batch_bytes: u64,
        head_bytes: u64,
        row_bytes: u64,
        col_bytes: u64,
    }
}

impl From<Heads> for HeadsView {
    fn from(heads: Heads) -> Self {
        let bytes = |stride: usize| (stride * heads.dtype.size()) as u64;
        let ([batch_bytes, head_bytes, row_bytes], col_bytes) =
            (heads.strides.map(bytes), bytes(heads.col_stride));
        Self { address: heads.address, batch_bytes, head_bytes, row_bytes, col_bytes }
    }
}

kernel_struct! {
    /// How keys are divided among the blocks. Lengths are in steps, which are tiles of keys.
    pub(crate) struct Split {
        /// The scratch memory of `attention/parts.cuh`, whose slots have `part_rows` rows.
        notes: u64,
        softmaxes: u64,
        totals: u64,
        part_rows: u32,
        /// The blocks of a team, and the number of teams. With none, nothing is split.
        team: Divisor,
        teams: Divisor,
        /// A sequence is split if a head has this few tiles, or if all its heads have this few and
        /// its keys far outnumber its queries.
        most_tiles: u32,
        most_tiles_in_all: u32,
        /// What starting a tile costs, the shortest part worth having, and what merging costs.
        overhead: u32,
        least_steps: u32,
        tolerance: u32,
        /// How many keys a block asks L2 for while the previous kernel ends.
        early_keys: u32,
    }
}

kernel_struct! {
    /// The schedule and the results, which all kernels share.
    pub(crate) struct Work {
        out: HeadsView,
        /// These two are at address zero if there are none.
        lse: HeadsView,
        sinks: HeadsView,
        query_offsets: IndexRow,
        key_offsets: IndexRow,
        pages: PageList,
        split: Split,
        sequences: u32,
        /// The rows of the queries, and the most keys of a sequence.
        queries: i32,
        keys: i32,
        /// The heads that share a tile.
        pack: Divisor,
        /// Packs of heads: in one batch, in all, and for each head of keys.
        heads: u32,
        all_heads: u32,
        group: Divisor,
        /// How many heads take turns, longest tiles first.
        band: u32,
        units: u32,
        is_paired: u32,
        /// Indexes the enum of `attention/tile.cuh`.
        mask: u32,
        window: i32,
        /// The keys in a box of TMA, or zero without maps.
        box_rows: u32,
        reads_keys_once: u32,
        out_has_vectors: u32,
        sinks_are_f32: u32,
        log2_scale: f32,
        /// How far a score may pass its row's maximum before the row is rescaled.
        slack: f32,
        /// What multiplies a score before its tanh is taken.
        cap_factor: f32,
        value_scale: f32,
        lse_factor: f32,
    }
}

kernel_struct! {
    /// One for each axis that a tensor map has, and zero for one that is broadcast.
    pub(crate) struct Broadcast {
        batch: i32,
        head: i32,
    }
}

kernel_struct! {
    pub(crate) struct Parameters {
        /// The portable kernels have no map, and those that gather none of the queries. Latent
        /// keys have that of their RoPE in place of the values'.
        query_map: TensorMap,
        key_map: TensorMap,
        value_map: TensorMap,
        query: HeadsView,
        key: HeadsView,
        value: HeadsView,
        query_rope: HeadsView,
        key_rope: HeadsView,
        work: Work,
        query_steps: Broadcast,
        key_steps: Broadcast,
        value_steps: Broadcast,
        /// TMA reads zeros from this row on.
        mapped_keys: i32,
    }
}
