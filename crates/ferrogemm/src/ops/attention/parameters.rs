//! What the attention kernels are told.

use super::job::Heads;
use crate::DType;
use crate::cuda::tensor_map::TensorMap;
use crate::jit::kernel_struct;
use crate::tensor::Matrices;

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
    pub(crate) struct OffsetsView {
        address: u64,
        entry_bytes: u64,
        is_i64: u32,
    }
}

impl From<Matrices> for OffsetsView {
    fn from(entries: Matrices) -> Self {
        let entry_bytes = (entries.col_stride * entries.dtype.size()) as u64;
        Self { address: entries.address, entry_bytes, is_i64: (entries.dtype == DType::I64).into() }
    }
}

kernel_struct! {
    /// The schedule and the results, which both kernels share.
    pub(crate) struct Work {
        out: HeadsView,
        /// At address zero if it is not wanted.
        lse: HeadsView,
        query_offsets: OffsetsView,
        key_offsets: OffsetsView,
        /// Zero unless ragged.
        sequences: u32,
        /// Rows of the tensors.
        queries: i32,
        keys: i32,
        /// Heads of queries: in one batch, in all, and for each head of keys.
        heads: u32,
        all_heads: u32,
        group: u32,
        /// How many heads take turns, longest tiles first.
        band: u32,
        /// Indexes the enum of `attention/schedule.cuh`.
        mask: u32,
        out_has_vectors: u32,
        log2_scale: f32,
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

pub(crate) mod hopper {
    use super::*;

    kernel_struct! {
        pub(crate) struct Parameters {
            query_map: TensorMap,
            key_map: TensorMap,
            value_map: TensorMap,
            work: Work,
            units: u32,
            is_paired: u32,
            query_steps: Broadcast,
            key_steps: Broadcast,
            value_steps: Broadcast,
            /// TMA reads zeros from this row on.
            mapped_keys: i32,
        }
    }
}

pub(crate) mod portable {
    use super::*;

    kernel_struct! {
        pub(crate) struct Parameters {
            query: HeadsView,
            key: HeadsView,
            value: HeadsView,
            work: Work,
        }
    }
}
