//! The rows that an expert's products read, and which format suits which weights.

use crate::format::{Factor, MX_BLOCK, Scales};
use crate::tensor::Matrices;
use crate::{DType, Format};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum RowFormat {
    /// BF16 or FP16.
    Plain(DType),
    /// [`Format::FP8_TOKEN`].
    Fp8,
    /// [`Format::MXFP8`], under [`ScaleRule::Ceil`](crate::ScaleRule::Ceil).
    Mxfp8,
}

impl RowFormat {
    /// What meets these weights unless the caller chooses. `float` is the layer's 16-bit type.
    pub fn usual(weights: &Factor, float: DType) -> Self {
        match (weights.values.dtype, &weights.scales) {
            (dtype, None) => Self::Plain(dtype),
            (_, Some(scales)) if scales.has_fp8_blocks() => Self::Fp8,
            (DType::E4M3 | DType::E5M2, _) => Self::Mxfp8,
            _ => Self::Plain(float),
        }
    }

    /// Whether some kernel multiplies such rows by these weights.
    pub fn meets(self, weights: &Factor) -> bool {
        let values = Matrices::rows(0, self.element(), 0);
        Rows { format: self, values, scales: values }.factor().check_meets(weights).is_ok()
    }

    pub fn of(format: Format) -> Option<Self> {
        [Self::Fp8, Self::Mxfp8].into_iter().find(|rows| rows.format() == Some(format))
    }

    /// That of quantized tokens, if they can be copied into rows as they are.
    pub fn of_tokens(tokens: &Factor) -> Option<Self> {
        let scales = tokens.scales?;
        match (tokens.values.dtype, scales.entries.dtype, scales.k_per_scale()) {
            (DType::E4M3, DType::E8M0, MX_BLOCK) => Some(Self::Mxfp8),
            _ => tokens.is_plain_or_block_fp8().then_some(Self::Fp8),
        }
    }

    pub fn format(self) -> Option<Format> {
        match self {
            Self::Plain(_) => None,
            Self::Fp8 => Some(Format::FP8_TOKEN),
            Self::Mxfp8 => Some(Format::MXFP8),
        }
    }

    pub fn element(self) -> DType {
        match self {
            Self::Plain(dtype) => dtype,
            Self::Fp8 | Self::Mxfp8 => DType::E4M3,
        }
    }
}

/// A buffer of rows. Plain ones have scales that take no memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub format: RowFormat,
    pub values: Matrices,
    pub scales: Matrices,
}

impl Rows {
    pub fn factor(&self) -> Factor {
        let is_padded = self.format == RowFormat::Mxfp8;
        let scales = |format| Scales { is_padded, ..Scales::of(self.scales, format) };
        Factor { values: self.values, scales: self.format.format().map(scales) }
    }
}
