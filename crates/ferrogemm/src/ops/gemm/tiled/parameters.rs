//! What a GEMM kernel is told at launch. Its A is the operand along the tile's rows.

use super::problem::Schedule;
use crate::cuda::tensor_map::TensorMap;
use crate::jit::kernel_struct;
use crate::kernel::source::Source;
use crate::kernel::strided::Strided;
use crate::ops::gemm::feed::{Feed, TokenFeed};
use crate::ops::gemm::gating::Gating;
use crate::ops::gemm::job::{Groups, Product};

kernel_struct! {
    pub(crate) struct Extents {
        batch: i32,
        rows: i32,
        cols: i32,
        k_stages: i32,
        band_height: u32,
    }
}

kernel_struct! {
    pub(crate) struct OperandHints {
        /// Zero if one matrix serves the whole batch.
        has_batch: u32,
        is_read_once: u32,
        prefetch_stages: i32,
        /// Lines in a box of the usual map and of the edge map. Both are zero if every tile must
        /// load the usual boxes.
        box_lines: i32,
        edge_lines: i32,
    }
}

kernel_struct! {
    pub(crate) struct RowGroupsView {
        address: u64,
        entry_bytes: u64,
        /// For labels, where the list of their runs lies.
        runs: u64,
        form: u32,
        count: i32,
        rows: i32,
        alignment: u32,
        zeros_alignment: u32,
        is_settled: u32,
        first_label: u32,
    }
}

impl RowGroupsView {
    /// Labels need their list of runs as well.
    pub fn new(product: &Product, groups: &Groups) -> Self {
        Self {
            address: groups.entries.address,
            entry_bytes: (groups.entries.col_stride * groups.entries.dtype.size()) as u64,
            runs: 0,
            form: groups.form as u32,
            count: product.batch as i32,
            rows: product.m as i32,
            alignment: groups.alignment as u32,
            zeros_alignment: groups.zeros_alignment as u32,
            is_settled: groups.is_settled.into(),
            first_label: groups.first_label as u32,
        }
    }
}

kernel_struct! {
    /// See [`TokenFeed`].
    pub(crate) struct TokenSource {
        values: Strided,
        table: u64,
        rows_per_token: u32,
    }
}

kernel_struct! {
    /// The weights, for a block to fetch its first stages of into L2 without a tensor map.
    pub(crate) struct EarlyPrefetch {
        values: Strided,
        k_bytes: u32,
        stages: i32,
        is_a: u32,
    }
}

kernel_struct! {
    /// Scratch memory for the last wave: a flag and the sums of each consumer warp.
    pub(crate) struct Tail {
        flags: u64,
        sums: u64,
        most_parts: u32,
        lead_stages: u32,
    }
}

kernel_struct! {
    pub(crate) struct Tickets {
        /// Of a flag and a counter in scratch memory.
        address: u64,
        /// A block draws its next tile when this many stages are left to load.
        lead_stages: i32,
    }
}

kernel_struct! {
    pub(crate) struct Parameters {
        a_map: TensorMap,
        b_map: TensorMap,
        /// The kernel looks for each edge map two maps after the usual one.
        a_edge_map: TensorMap,
        b_edge_map: TensorMap,
        out_map: TensorMap,
        extents: Extents,
        a: OperandHints,
        b: OperandHints,
        /// What TMA delivers for one stage of a whole tile.
        stage_bytes: u32,
        alpha: f32,
        early_prefetch: EarlyPrefetch,
        /// A compact block lets the next kernel start when this many stages are left to load.
        next_kernel_lead: i32,
        a_scales: Strided,
        /// The 16-bit tokens of W4A16 have none, and leave this to the weights' zero points or tensor scale.
        b_scales: Strided,
        out: Strided,
        c: Strided,
        bias: Strided,
        groups: RowGroupsView,
        gating: Gating,
        out_scales: Strided,
        /// The address of a table of `KGroup`s.
        k_groups: u64,
        /// Where tokens that are quantized on the way end, and the hardware's scales.
        k: u32,
        tokens: TokenSource,
        tail: Tail,
        tickets: Tickets,
    }
}

impl Parameters {
    pub fn set_tokens(&mut self, tokens: &TokenFeed) {
        let TokenFeed { feed, values, table, rows_per_token, gating } = *tokens;
        self.tokens =
            TokenSource { values: values.into(), table, rows_per_token: rows_per_token as u32 };
        if feed == Feed::Activate {
            self.gating = gating;
        }
    }
}

kernel_struct! {
    /// One entry of the table of groups along K. An empty group's maps are not written.
    pub(crate) struct KGroup {
        a_map: TensorMap,
        b_map: TensorMap,
        first_block: i32,
        k_stages: i32,
    }
}

impl Schedule {
    /// Declares the parameters, and what they point to under this schedule.
    pub fn declare_parameters(self, source: Source) -> Source {
        let source = source.declare::<Parameters>();
        if self == Self::KGroups { source.declare::<KGroup>() } else { source }
    }
}
