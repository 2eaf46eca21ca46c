//! A kernel of `mixed/gemm.cuh`: what changes its code, its sizes and its source.

use super::tiling::{MOST_COLS, MixedTiling};
use crate::DType;
use crate::jit::{KernelSpec, kernel_struct};
use crate::ops::operand::{Factor, SCALE_BLOCK, values_per_element};
use crate::plan::gemm::parameters::{Extents, RowGroupsView};
use crate::plan::gemm::problem::{Resources, Schedule};
use crate::plan::scale_view::ScaleView;
use crate::plan::source::Source;
use crate::plan::strided::Strided;

/// Values along K in one pipeline stage.
pub(crate) const STAGE_K: u32 = 128;
const WARP_SIZE: u32 = 32;
const PIECE_BYTES: u32 = 16 * 8 * size_of::<f32>() as u32;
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

/// What an operand's scales multiply: its values, or the FP32 sums of each 32 or 128 along K.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ScaleUse {
    None,
    InValues,
    PerBlock,
    PerStage,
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

    /// The shared memory of one stage.
    fn bytes(&self, rows: u32) -> u32 {
        let scale_bytes =
            |scales: DType| (STAGE_K / self.k_per_scale * scales.size() as u32).max(4);
        (rows * (self.stage_bytes() + self.scales.map_or(0, scale_bytes))).next_multiple_of(128)
    }

    /// Scales are multiplied into the values where `compute` holds every such product.
    pub(super) fn scale_use(&self, compute: DType) -> ScaleUse {
        match (self.scales, compute) {
            (None, _) => ScaleUse::None,
            (Some(DType::E4M3), _) | (Some(DType::E8M0), DType::BF16) => ScaleUse::InValues,
            _ if self.k_per_scale == STAGE_K => ScaleUse::PerStage,
            _ => ScaleUse::PerBlock,
        }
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

    /// How many blocks have shared memory and registers on one multiprocessor, if any has.
    pub(super) fn most_blocks(
        types: MixedTypes,
        tiling: MixedTiling,
        resources: &Resources,
    ) -> Option<u32> {
        let bytes = used_bytes(&types, &tiling);
        (1..=most_warps(&types, &tiling) / tiling.warps)
            .rev()
            .find(|&blocks| bytes <= resources.shared_bytes_for_each(blocks))
    }

    pub(crate) fn threads(&self) -> u32 {
        self.tiling.warps * WARP_SIZE
    }

    fn schedule(&self) -> Schedule {
        if self.types.is_grouped { Schedule::RowGroups } else { Schedule::Dense }
    }
}

fn inbox_bytes(tiling: &MixedTiling) -> u32 {
    match tiling.k_splits {
        1 => 0,
        blocks => tiling.pieces().next_multiple_of(blocks) * PIECE_BYTES,
    }
}

fn used_bytes(types: &MixedTypes, tiling: &MixedTiling) -> u32 {
    let stage_bytes = types.weights.bytes(tiling.rows) + types.tokens.bytes(tiling.cols);
    tiling.warps * tiling.stages * stage_bytes + inbox_bytes(tiling) + BARRIER_BYTES
}

/// Warps for which one multiprocessor has registers: 16 of 128 each, 12 of 168 or 8 of 255. The
/// bounds are those up to which `ferrogemm-sweep compile` finds no spills.
fn most_warps(types: &MixedTypes, tiling: &MixedTiling) -> u32 {
    let sides = [types.weights, types.tokens];
    let scales_sums = sides.iter().any(|side| {
        matches!(side.scale_use(types.compute()), ScaleUse::PerBlock | ScaleUse::PerStage)
    });
    let pressure = tiling.pieces() * (1 + u32::from(scales_sums))
        + 2 * u32::from(types.is_grouped)
        + u32::from(tiling.cols == MOST_COLS)
        + u32::from(sides.iter().any(|side| !side.has_aligned_scales));
    match pressure {
        ..=6 => 16,
        7..=11 => 12,
        12..=23 => 8,
        _ => 0,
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
        for (name, side, rows) in
            [("WeightsSide", types.weights, tiling.rows), ("TokensSide", types.tokens, tiling.cols)]
        {
            let scale_use = side.scale_use(types.compute());
            source = source.config(
                name,
                &[("Values", Some(side.values)), ("Scale", side.scales)],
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
                    ("tile_rows", &tiling.rows),
                    ("tile_cols", &tiling.cols),
                    ("cluster_size", &tiling.k_splits),
                    ("k_splits", &tiling.k_splits),
                    ("stages", &tiling.stages),
                    ("inbox_bytes", &inbox_bytes(tiling)),
                    ("used_bytes", &used_bytes(types, tiling)),
                    ("is_swapped", &true),
                    ("shares_a", &false),
                    ("shares_b", &false),
                ],
                &members,
            )
            .finish(&self.name(), self.threads(), self.blocks_per_sm, "mixed_gemm<Kernel>")
    }
}
