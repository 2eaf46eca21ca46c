//! The kernel that runs before a K-grouped GEMM and describes each group to it.

use crate::DType;
use crate::cuda::tensor_map::TensorMap;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::plain_map::PlainMap;
use crate::kernel::source::Source;
use crate::kernel::strided::Strided;
use crate::ops::gemm::job::{Product, Split};
use crate::ops::gemm::tiled::parameters::KGroup;

pub(crate) const WARPS: u32 = 4;
pub(crate) const BLOCKS_PER_SM: u32 = 4;

kernel_struct! {
    pub(crate) struct GroupedOperand {
        /// A map with the right boxes, of which each group gets an edited copy.
        map: TensorMap,
        /// Rows run along M or N, and columns along K.
        values: Strided,
        /// Room for copies of the groups, or zero if all are sure to be addressable.
        copies: u64,
        len: u32,
        is_packed: u32,
        is_k_major: u32,
        /// Whether a group is addressable if its start and its rows are aligned.
        may_stay: u32,
        /// Whether its columns divide into aligned vectors.
        has_column_vectors: u32,
    }
}

kernel_struct! {
    /// What `gemm/schedule/k_spans.cuh` reads.
    pub(crate) struct KGroupsView {
        entries: u64,
        entry_bytes: u64,
        form: u32,
        count: u32,
        k: u32,
        alignment: u32,
        scale_blocks: u32,
    }
}

impl KGroupsView {
    pub fn new(product: &Product, split: &Split) -> Self {
        Self {
            entries: split.entries.address,
            entry_bytes: (split.entries.col_stride * size_of::<i32>()) as u64,
            form: split.form as u32,
            count: product.batch as u32,
            k: product.k as u32,
            alignment: split.alignment as u32,
            scale_blocks: split.scale_blocks as u32,
        }
    }
}

kernel_struct! {
    pub(crate) struct Parameters {
        a: GroupedOperand,
        b: GroupedOperand,
        table: u64,
        groups: KGroupsView,
    }
}

/// The kernel of `gemm/pre_pass/k_group_table.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct KGroupTableKernel {
    /// 1 or 2.
    pub element_bytes: usize,
    /// Whether the table is for a portable GEMM.
    pub has_plain_maps: bool,
}

impl KernelSpec for KGroupTableKernel {
    fn name(&self) -> String {
        let path = if self.has_plain_maps { "portable_" } else { "" };
        format!("ferrogemm_{path}k_group_table_{}bit", 8 * self.element_bytes)
    }

    fn source(&self) -> String {
        // Only bits are moved, so one type stands for all of its size.
        let element = if self.element_bytes == 1 { DType::E4M3 } else { DType::BF16 };
        let body = format!("fill_k_group_table<{element}, {}>", self.has_plain_maps);
        Source::new()
            .declare::<KGroup>()
            .declare::<PlainMap>()
            .declare::<Parameters>()
            .include("gemm/pre_pass/k_group_table")
            .finish(&self.name(), 32 * WARPS, BLOCKS_PER_SM, &body)
    }
}
