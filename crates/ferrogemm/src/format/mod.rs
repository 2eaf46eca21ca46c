//! Number formats, and the operands that have them.

mod factor;
mod int4;
mod names;
mod operand;
mod scales;

pub(crate) use factor::{Accepted, Factor, Role};
pub(crate) use int4::{INT4_LARGEST, INT4_MIDDLE};
pub use operand::Operand;
pub(crate) use scales::{Misfit, Scales, scales_per_entry, tensor_scale};

use crate::{DType, Error, Result};

/// Values along K that share a scale in block FP8, and the other side of a square block.
pub(crate) const SCALE_BLOCK: usize = 128;
/// Values that share a scale in the MX formats.
pub(crate) const MX_BLOCK: usize = 32;
/// Values that share a scale in NVFP4.
pub(crate) const NV_BLOCK: usize = 16;
/// E8M0 scales in one packed word.
pub(crate) const PER_WORD: usize = 4;

/// How a quantized matrix stands for its numbers: the type of its values, the type of their scales,
/// and the block of values that share a scale.
///
/// An [`Operand`]'s format is inferred from its tensors, unless [`Operand::with_format`] states it.
///
/// ```
/// use ferrogemm::{DType, Format};
///
/// assert_eq!(Format::new(DType::E2M1x2, DType::E8M0, [1, 32])?, Format::MXFP4);
/// assert_eq!("mxfp4".parse::<Format>()?.scale_shape(4, 96), [4, 3]);
/// assert_eq!(Format::FP8_TOKEN.t(), Format::FP8_CHANNEL);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    element: DType,
    scale: DType,
    block: [usize; 2],
    /// Whether the numbers of one element lie in a column. Never so for elements that hold one.
    packs_rows: bool,
    has_zero_points: bool,
}

impl Format {
    /// The side of a block that spans its axis, however long that is.
    pub const WHOLE: usize = usize::MAX;

    /// E4M3 with an FP32 scale for each 1x128, for activations.
    pub const FP8_TOKEN: Self = Self::of(DType::E4M3, DType::F32, [1, SCALE_BLOCK]);
    /// The same for each 128x1, for the operands of a weight gradient.
    pub const FP8_CHANNEL: Self = Self::FP8_TOKEN.t();
    /// The same for each 128x128, for weights.
    pub const FP8_BLOCK: Self = Self::of(DType::E4M3, DType::F32, [SCALE_BLOCK; 2]);
    /// The same for each row.
    pub const FP8_ROW: Self = Self::of(DType::E4M3, DType::F32, [1, Self::WHOLE]);
    /// E4M3 with an E8M0 scale for each 1x32.
    pub const MXFP8: Self = Self::of(DType::E4M3, DType::E8M0, [1, MX_BLOCK]);
    /// E5M2 with an E8M0 scale for each 1x32.
    pub const MXFP8_E5M2: Self = Self::of(DType::E5M2, DType::E8M0, [1, MX_BLOCK]);
    /// FP4 with an E8M0 scale for each 1x32.
    pub const MXFP4: Self = Self::of(DType::E2M1x2, DType::E8M0, [1, MX_BLOCK]);
    /// FP4 with an E4M3 scale for each 1x16, and perhaps an [`Operand::tensor_scale`].
    pub const NVFP4: Self = Self::of(DType::E2M1x2, DType::E4M3, [1, NV_BLOCK]);
    /// INT4 with a BF16 scale for each 1x128. [`Format::new`] makes the other kinds of INT4.
    pub const INT4: Self = Self::of(DType::I4x2, DType::BF16, [1, SCALE_BLOCK]);

    pub(crate) const fn of(element: DType, scale: DType, block: [usize; 2]) -> Self {
        Self { element, scale, block, packs_rows: false, has_zero_points: false }
    }

    /// Values are E4M3, E5M2 or E2M1x2, whose pairs lie along a row. Scales are FP32 or E8M0, and a
    /// side of their `block` is 1, 32, 128 or [`Format::WHOLE`]. FP4 may instead have an E4M3 scale
    /// for each 16 columns. I4x2 values have a BF16 or FP16 scale for each 32, 64 or 128 columns of
    /// one row. Anything else is [`Error::Unsupported`].
    pub fn new(element: DType, scale: DType, block: [usize; 2]) -> Result<Self> {
        let is_usual = |side: usize| [1, MX_BLOCK, SCALE_BLOCK, Self::WHOLE].contains(&side);
        let has_known_cols = match (element, scale) {
            (DType::E4M3 | DType::E5M2, DType::F32 | DType::E8M0) => is_usual(block[1]),
            (DType::E2M1x2, DType::F32 | DType::E8M0) => is_usual(block[1]) && block[1] > 1,
            (DType::E2M1x2, DType::E4M3) => block[1] == NV_BLOCK,
            (DType::I4x2, DType::BF16 | DType::F16) => {
                block[0] == 1 && int4::GROUPS.contains(&block[1])
            }
            _ => false,
        };
        let format = Self::of(element, scale, block);
        match has_known_cols && is_usual(block[0]) {
            true => Ok(format),
            false => Err(Error::Unsupported(format!("format: no kernel takes {format}"))),
        }
    }

    /// The same INT4 with an [`Operand::zero_points`] entry beside each scale. Other elements are
    /// [`Error::Unsupported`].
    ///
    /// ```
    /// use ferrogemm::{DType, Format};
    ///
    /// let awq = Format::new(DType::I4x2, DType::F16, [1, 64])?.with_zero_points()?;
    /// assert_eq!(awq, "int4_g64_f16_zp".parse()?);
    /// # Ok::<(), ferrogemm::Error>(())
    /// ```
    pub fn with_zero_points(self) -> Result<Self> {
        match self.element {
            DType::I4x2 => Ok(Self { has_zero_points: true, ..self }),
            _ => Err(Error::Unsupported(format!("format: no kernel takes zero points for {self}"))),
        }
    }

    /// Whether each block has a zero point of its own.
    pub const fn has_zero_points(self) -> bool {
        self.has_zero_points
    }

    /// The same with so many rows to a block.
    pub(crate) const fn with_block_rows(self, rows: usize) -> Self {
        Self { block: [rows, self.block[1]], ..self }
    }

    /// The type of the values.
    pub const fn element(self) -> DType {
        self.element
    }

    /// The type of one scale.
    pub const fn scale(self) -> DType {
        self.scale
    }

    /// The rows and columns of values that share a scale. The last block of an axis may be partial.
    pub const fn block(self) -> [usize; 2] {
        self.block
    }

    /// The format of the transposed matrix.
    #[must_use]
    pub const fn t(self) -> Self {
        let packs_rows = self.element.values_per_element() > 1 && !self.packs_rows;
        Self { block: [self.block[1], self.block[0]], packs_rows, ..self }
    }

    /// The shape of the elements that hold a `[rows, cols]` matrix.
    pub const fn value_shape(self, rows: usize, cols: usize) -> [usize; 2] {
        let count = self.element.values_per_element();
        if self.packs_rows { [rows.div_ceil(count), cols] } else { [rows, cols.div_ceil(count)] }
    }

    /// The shape of that matrix's scales.
    pub const fn scale_shape(self, rows: usize, cols: usize) -> [usize; 2] {
        const fn blocks(size: usize, side: usize) -> usize {
            if side == Format::WHOLE { 1 } else { size.div_ceil(side) }
        }
        [blocks(rows, self.block[0]), blocks(cols, self.block[1])]
    }

    /// Whether the format is NVFP4's kind, whose scales may have a second factor.
    #[doc(hidden)]
    pub const fn takes_tensor_scale(self) -> bool {
        matches!(self.scale, DType::E4M3)
    }

    /// Whether blocks and packed elements run along the rows, as they must along a product's K.
    pub(crate) const fn runs_along_rows(self) -> bool {
        !self.packs_rows && (self.block[1] > 1 || self.block[0] == 1)
    }
}
