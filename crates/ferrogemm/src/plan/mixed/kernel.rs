//! A kernel of `mixed/gemm.cuh`: what changes its code, its sizes and its source.

use crate::DType;
use crate::jit::{KernelSpec, kernel_struct};
use crate::ops::operand::{Factor, SCALE_BLOCK, values_per_element};
use crate::plan::gemm::parameters::{Extents, RowGroupsView};
use crate::plan::gemm::problem::Schedule;
use crate::plan::scale_view::ScaleView;
use crate::plan::source::Source;
use crate::plan::strided::Strided;

/// Values along K in one pipeline stage.
pub(crate) const STAGE_K: u32 = 128;
/// A warp has as many rows of weights as lanes.
pub(super) const WARP_SIZE: u32 = 32;
const SCALE_VECTOR_BYTES: u32 = 16;
const BARRIER_BYTES: u32 = 8;

kernel_struct! {
    pub(crate) struct SideView {
        values: Strided,
        scales: ScaleView,
        /// The size of a row's values, and the number of its scales.
        row_bytes: u32,
        scale_count: u32,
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
    pub fn new(factor: &Factor, k: usize) -> Self {
        let dtype = factor.values.dtype;
        Self {
            values: factor.values.into(),
            scales: factor.scales.map(ScaleView::from).unwrap_or_default(),
            row_bytes: (k / values_per_element(dtype) * dtype.size()) as u32,
            scale_count: factor.scales.map_or(0, |scales| k.div_ceil(scales.k_per_scale) as u32),
        }
    }
}

/// What a kernel must know of one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SideFormat {
    /// BF16, FP16, E4M3, E5M2, or U8 for pairs of FP4.
    pub values: DType,
    /// FP32, E8M0 or E4M3.
    pub scales: Option<DType>,
    /// 16, 32 or 128.
    pub k_per_scale: u32,
    /// Whether scales can be fetched as aligned words.
    pub has_aligned_scales: bool,
}

impl SideFormat {
    pub(crate) fn of(factor: &Factor) -> Self {
        let is_aligned = |ScaleView { entries, .. }: ScaleView| {
            let steps = [entries.address, entries.batch_bytes, entries.row_bytes];
            entries.col_bytes == 1 && steps.iter().all(|step| step.is_multiple_of(4))
        };
        Self {
            values: factor.values.dtype,
            scales: factor.scales.map(|scales| scales.dtype()),
            k_per_scale: factor.scales.map_or(SCALE_BLOCK, |scales| scales.k_per_scale) as u32,
            has_aligned_scales: factor
                .scales
                .is_none_or(|scales| scales.dtype() == DType::F32 || is_aligned(scales.into())),
        }
    }

    /// The size of one row's values in a stage.
    pub(super) fn stage_bytes(&self) -> u32 {
        STAGE_K * self.values.size() as u32 / values_per_element(self.values) as u32
    }

    /// The shared memory of one row.
    fn bytes(&self, stages: u32) -> u32 {
        let scale_slots = self.scales.map_or(0, |scales| {
            let stage_bytes = (STAGE_K / self.k_per_scale * scales.size() as u32).max(4);
            (stages - 1).div_ceil(SCALE_VECTOR_BYTES / stage_bytes) + 1
        });
        stages * self.stage_bytes() + scale_slots * SCALE_VECTOR_BYTES
    }

    fn name(&self) -> String {
        let values = if self.values == DType::U8 { "e2m1" } else { self.values.name() };
        match self.scales {
            Some(scales) => format!("{values}_{scales}x{}", self.k_per_scale),
            None => values.into(),
        }
    }
}

/// What a product's kernel depends on, apart from the planner's choices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MixedTypes {
    /// The caller's `b`.
    pub weights: SideFormat,
    /// The caller's `a`.
    pub tokens: SideFormat,
    /// The type of the result.
    pub output: DType,
    /// That of `c`.
    pub addend: Option<DType>,
    /// That of the bias.
    pub bias: Option<DType>,
    /// Whether the tokens come in groups.
    pub is_grouped: bool,
}

impl MixedTypes {
    /// What the tensor cores multiply. FP8 is cheaper to widen to FP16.
    pub(super) fn compute(&self) -> DType {
        if self.tokens.values == DType::BF16 { DType::BF16 } else { DType::F16 }
    }
}

/// A kernel of `mixed/gemm.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MixedKernel {
    /// What it multiplies.
    pub types: MixedTypes,
    /// Each takes 32 rows of the weights.
    pub warps: u32,
    /// The tokens of a tile.
    pub cols: u32,
    /// The blocks of a cluster, which divide K.
    pub k_splits: u32,
    /// The depth of the pipeline.
    pub stages: u32,
    /// How many blocks must fit a multiprocessor.
    pub blocks_per_sm: u32,
}

impl MixedKernel {
    /// Also the rows of a tile.
    pub(crate) fn threads(&self) -> u32 {
        self.warps * WARP_SIZE
    }

    fn inbox_bytes(&self) -> u32 {
        const PIECE: u32 = 16 * 8;
        let pieces = (self.threads() * self.cols / PIECE).next_multiple_of(self.k_splits);
        if self.k_splits == 1 { 0 } else { pieces * PIECE * size_of::<f32>() as u32 }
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
        let split =
            if self.k_splits > 1 { format!("_split{}", self.k_splits) } else { String::new() };
        format!(
            "ferrogemm_mixed_{kind}_{tokens}_{weights}_{output}_{}x{}{split}",
            self.threads(),
            self.cols
        )
    }

    fn shared_bytes(&self) -> u32 {
        self.threads() * self.types.weights.bytes(self.stages)
            + self.cols * self.types.tokens.bytes(self.stages)
            + self.inbox_bytes()
            + BARRIER_BYTES
    }

    fn source(&self) -> String {
        let (types, (schedule_header, schedule)) = (&self.types, self.schedule().header_and_type());
        let mut source = Source::new().declare::<Parameters>();
        for (name, side, rows) in [
            ("WeightsSide", types.weights, self.threads()),
            ("TokensSide", types.tokens, self.cols),
        ] {
            source = source.config(
                name,
                &[("Values", Some(side.values)), ("Scale", side.scales)],
                &[
                    ("rows", &rows),
                    ("k_per_scale", &side.k_per_scale),
                    ("has_aligned_scales", &side.has_aligned_scales),
                ],
                "",
            );
        }
        let members = format!(
            "    using Weights = WeightsSide;\n    using Tokens = TokensSide;\n    \
             template <class K> using Schedule = {schedule}<K>;\n"
        );
        source
            .include(&format!("schedule/{schedule_header}"))
            .include("mixed/gemm")
            .config(
                "Kernel",
                &[
                    ("Compute", Some(types.compute())),
                    ("Output", Some(types.output)),
                    ("Addend", types.addend),
                    ("Bias", types.bias),
                ],
                &[
                    ("threads", &self.threads()),
                    ("tile_rows", &self.threads()),
                    ("tile_cols", &self.cols),
                    ("cluster_size", &self.k_splits),
                    ("k_splits", &self.k_splits),
                    ("stages", &self.stages),
                    ("inbox_bytes", &self.inbox_bytes()),
                    ("shared_bytes", &self.shared_bytes()),
                    ("is_swapped", &true),
                    ("shares_a", &false),
                    ("shares_b", &false),
                ],
                &members,
            )
            .finish(&self.name(), self.threads(), self.blocks_per_sm, "mixed_gemm<Kernel>")
    }
}
