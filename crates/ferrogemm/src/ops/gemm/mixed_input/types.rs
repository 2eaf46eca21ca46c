//! The formats of a mixed-input product, and how a kernel applies their scales.

use super::tiling::MixedTiling;
use crate::DType;
use crate::format::{Factor, SCALE_BLOCK, Scales};
use crate::kernel::scale_view::ScaleView;
use crate::kernel::strided::Strided;

/// Values along K in one pipeline stage.
pub(crate) const STAGE_K: u32 = 128;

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
    /// BF16, FP16, E4M3, E5M2, E2M1x2 or I4x2.
    pub values: DType,
    /// FP32, E8M0 or E4M3, and for INT4 BF16 or FP16.
    pub scales: Option<DType>,
    /// 16, 32, 64 or 128.
    pub k_per_scale: u32,
    /// Whether a byte comes with each scale.
    pub has_zero_points: bool,
    /// Whether scales, and any zero points, can be fetched as aligned words.
    pub has_aligned_scales: bool,
}

impl SideFormat {
    pub(crate) fn of(factor: &Factor) -> Self {
        let has_words = |entries: Strided, dtype: DType| {
            let steps = [entries.address, entries.batch_bytes, entries.row_bytes];
            entries.col_bytes == dtype.size() as u64
                && steps.iter().all(|step| step.is_multiple_of(4))
        };
        let is_aligned = |scales: Scales| {
            has_words(ScaleView::from(scales).entries, scales.dtype())
                && scales.zero_points.is_none_or(|bytes| has_words(bytes.into(), bytes.dtype))
        };
        Self {
            values: factor.values.dtype,
            scales: factor.scales.map(|scales| scales.dtype()),
            k_per_scale: factor.scales.map_or(SCALE_BLOCK, |scales| scales.k_per_scale()) as u32,
            has_zero_points: factor.scales.is_some_and(|scales| scales.zero_points.is_some()),
            has_aligned_scales: factor
                .scales
                .is_none_or(|scales| scales.dtype() == DType::F32 || is_aligned(scales)),
        }
    }

    /// The size of one row's values in a stage.
    pub(super) fn stage_bytes(&self) -> u32 {
        STAGE_K * self.values.size() as u32 / self.values.values_per_element() as u32
    }

    /// The shared memory of one stage.
    pub(super) fn bytes(&self, rows: u32) -> u32 {
        let in_words = |entries: DType| (STAGE_K / self.k_per_scale * entries.size() as u32).max(4);
        let entry_bytes: u32 =
            [self.scales, self.zero_points()].into_iter().flatten().map(in_words).sum();
        (rows * (self.stage_bytes() + entry_bytes)).next_multiple_of(128)
    }

    /// Their type.
    pub(super) fn zero_points(&self) -> Option<DType> {
        self.has_zero_points.then_some(DType::U8)
    }

    /// Scales are multiplied into the values where `compute` has their range and precision.
    fn scale_use(&self, compute: DType) -> ScaleUse {
        match (self.scales, compute) {
            (None, _) => ScaleUse::None,
            (Some(DType::E4M3), _) | (Some(DType::E8M0), DType::BF16) => ScaleUse::InValues,
            (Some(scales), _) if scales == compute => ScaleUse::InValues,
            _ if self.k_per_scale == STAGE_K => ScaleUse::PerStage,
            _ => ScaleUse::PerBlock,
        }
    }

    pub(super) fn name(&self) -> String {
        let values = match self.values {
            DType::E2M1x2 => "e2m1",
            DType::I4x2 if self.has_zero_points => "int4_zp",
            DType::I4x2 => "int4",
            other => other.name(),
        };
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
    /// What the tensor cores multiply. FP8 is cheaper to convert to FP16, but wgmma needs the
    /// E8M0 scales in the values.
    pub(super) fn compute(&self, tiling: &MixedTiling) -> DType {
        match self.tokens.values {
            DType::BF16 | DType::F16 => self.tokens.values,
            _ if tiling.uses_wgmma => DType::BF16,
            _ => DType::F16,
        }
    }

    /// Those of the weights and of the tokens.
    pub(super) fn scale_uses(&self, tiling: &MixedTiling) -> [ScaleUse; 2] {
        [self.weights, self.tokens].map(|side| side.scale_use(self.compute(tiling)))
    }
}
