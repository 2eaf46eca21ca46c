//! What a GEMM kernel is told at launch. Its A is the operand along the tile's rows.

use crate::cuda::tensor_map::TensorMap;
use crate::jit::kernel_struct;
use crate::plan::strided::Strided;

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
    }
}

kernel_struct! {
    /// Where an expert's two projections start among its outputs, and what clamps them.
    pub(crate) struct Gating {
        first_gate: u32,
        first_up: u32,
        has_limit: u32,
        limit: f32,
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
        /// What the copy engine delivers for one stage of a whole tile.
        stage_bytes: u32,
        alpha: f32,
        a_scales: Strided,
        b_scales: Strided,
        out: Strided,
        c: Strided,
        bias: Strided,
        groups: RowGroupsView,
        gating: Gating,
        out_scales: Strided,
        /// The address of a table of `KGroup`s.
        k_groups: u64,
        /// Where the hardware's scales end.
        k: u32,
    }
}
