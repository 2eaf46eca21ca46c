//! A kernel under `gemm/mixed_input/`: what changes its code, and its source.

use super::footprint::{PRODUCER_REGISTERS, consumer_registers, used_bytes};
use super::tiling::MixedTiling;
use super::types::{MixedTypes, ScaleUse};
use crate::device::Resources;
use crate::format::Factor;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::WARP_SIZE;
use crate::kernel::scale_view::ScaleView;
use crate::kernel::source::Source;
use crate::kernel::strided::Strided;
use crate::kernel::wgmma::Wgmma;
use crate::ops::gemm::tiled::parameters::{Extents, RowGroupsView};
use crate::ops::gemm::tiled::problem::Schedule;

kernel_struct! {
    pub(crate) struct SideView {
        values: Strided,
        scales: ScaleView,
        /// The size of a row's values, and the number of its scales.
        row_bytes: u32,
        scale_count: u32,
        /// Of one matrix. No copy may reach past its end.
        last_row: i32,
        /// Whether the tensor of scales is one of words, so that it cannot end inside one.
        scales_fill_words: u32,
    }
}

kernel_struct! {
    /// The weights lie along the rows, so the output is the caller's transposed.
    pub(crate) struct Parameters {
        weights: SideView,
        tokens: SideView,
        extents: Extents,
        alpha: f32,
        out: Strided,
        c: Strided,
        bias: Strided,
        groups: RowGroupsView,
    }
}

impl SideView {
    pub fn new(factor: &Factor, rows: usize, k: usize) -> Self {
        let dtype = factor.values.dtype;
        Self {
            values: factor.values.into(),
            scales: factor.scales.map(ScaleView::from).unwrap_or_default(),
            row_bytes: (k / dtype.values_per_element() * dtype.size()) as u32,
            scale_count: factor.scales.map_or(0, |scales| k.div_ceil(scales.k_per_scale()) as u32),
            last_row: rows as i32 - 1,
            scales_fill_words: factor
                .scales
                .is_some_and(|scales| scales.entries.dtype.size() == 4)
                .into(),
        }
    }
}

/// A kernel that dequantizes its operands in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MixedKernel {
    /// What it multiplies.
    pub types: MixedTypes,
    /// How it divides the work.
    pub tiling: MixedTiling,
    /// Whether the tiles of one matrix lie in one column.
    is_column: bool,
    pub(super) blocks_per_sm: u32,
    shared_bytes: u32,
}

impl MixedKernel {
    pub(super) fn new(
        types: MixedTypes,
        tiling: MixedTiling,
        is_column: bool,
        blocks_per_sm: u32,
        resources: &Resources,
    ) -> Self {
        // With room for one more, blocks that start under their predecessors would crowd some
        // multiprocessors and leave others idle.
        let too_much_for_more = resources.shared_bytes_for_each(blocks_per_sm + 1) + 1;
        let shared_bytes = used_bytes(&types, &tiling).max(too_much_for_more);
        Self { types, tiling, is_column, blocks_per_sm, shared_bytes }
    }

    pub(crate) fn threads(&self) -> u32 {
        self.tiling.all_warps() * WARP_SIZE
    }

    fn schedule(&self) -> Schedule {
        if self.types.is_grouped { Schedule::RowGroups } else { Schedule::Dense }
    }
}

impl KernelSpec for MixedKernel {
    fn name(&self) -> String {
        let MixedTypes { weights, tokens, output, .. } = self.types;
        let (kind, tokens, weights) =
            (self.schedule().kind_of_kernel(), tokens.name(), weights.name());
        format!("ferrogemm_mixed_{kind}_{tokens}_{weights}_{output}_{}", self.tiling)
    }

    fn shared_bytes(&self) -> u32 {
        self.shared_bytes
    }

    fn source(&self) -> String {
        let (types, tiling) = (&self.types, &self.tiling);
        let (schedule_header, schedule) = match self.is_column {
            true => ("column", "ColumnSchedule"),
            false => self.schedule().header_and_type(),
        };
        let mut source = Source::new().declare::<Parameters>();
        let sides = [("WeightsSide", types.weights), ("TokensSide", types.tokens)];
        for (index, (name, side)) in sides.into_iter().enumerate() {
            let (rows, scale_use) =
                (tiling.loaded_by_warp()[index], types.scale_uses(tiling)[index]);
            source = source.config(
                name,
                &[
                    ("Values", Some(side.values)),
                    ("Scale", side.scales),
                    ("ZeroPoint", side.zero_points()),
                ],
                &[
                    ("rows", &rows),
                    ("k_per_scale", &side.k_per_scale),
                    ("has_aligned_scales", &side.has_aligned_scales),
                    ("scales_values", &(scale_use == ScaleUse::InValues)),
                    ("scales_blocks", &(scale_use == ScaleUse::PerBlock)),
                    ("scales_stages", &(scale_use == ScaleUse::PerStage)),
                ],
                "",
            );
        }
        let mut members = format!(
            "    using Weights = WeightsSide;\n    using Tokens = TokensSide;\n    \
             template <class Self> using Schedule = {schedule}<Self>;\n"
        );
        if tiling.uses_wgmma {
            let (input, cols) = (types.compute(tiling), tiling.cols);
            let mma =
                Wgmma { input, cols, a_in_registers: true, a_is_k_major: true, b_is_k_major: true };
            let consumer = consumer_registers(tiling, self.blocks_per_sm);
            members += &format!(
                "    static constexpr u32 consumer_registers = {consumer}, producer_registers = {PRODUCER_REGISTERS};\n"
            );
            members += &mma.member_function("mma");
        }
        let (header, body) = match tiling.uses_wgmma {
            true => ("gemm/mixed_input/wgmma_gemm", "WgmmaGemm<Config>().run"),
            false => ("gemm/mixed_input/mma_gemm", "MmaGemm<Config>().run"),
        };
        source
            .include(&format!("gemm/schedule/{schedule_header}"))
            .include(header)
            .config(
                "Config",
                &[
                    ("Compute", Some(types.compute(tiling))),
                    ("Output", Some(types.output)),
                    ("Addend", types.addend),
                    ("Bias", types.bias),
                ],
                &[
                    ("warps", &tiling.warps),
                    ("tile_rows", &tiling.rows),
                    ("tile_cols", &tiling.cols),
                    ("cluster_size", &tiling.k_splits),
                    ("k_splits", &tiling.k_splits),
                    ("stages", &tiling.stages),
                    ("used_bytes", &used_bytes(types, tiling)),
                    ("is_swapped", &true),
                    ("shares_a", &false),
                    ("shares_b", &false),
                ],
                &members,
            )
            .finish(&self.name(), self.threads(), self.blocks_per_sm, body)
    }
}
