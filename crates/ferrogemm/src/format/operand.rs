//! A factor of a product: values, with scales if they are FP8, FP4 or INT4.

use super::{Factor, Format, MX_BLOCK, NV_BLOCK, PER_WORD, Role, SCALE_BLOCK};
use crate::tensor::{Matrices, check};
use crate::{DType, Error, Result, Tensor};

/// One factor of a product. BF16 and FP16 tensors convert with `into`.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) values: Tensor<'a>,
    pub(crate) scales: Option<Tensor<'a>>,
    pub(crate) tensor_scale: Option<Tensor<'a>>,
    pub(crate) zero_points: Option<Tensor<'a>>,
    /// The K of one scale, where the caller has stated it.
    pub(crate) scale_block: Option<usize>,
    /// The whole format, likewise.
    pub(crate) format: Option<Format>,
    /// Whether [`Operand::t`] made it, which the shapes of FP4 cannot always show.
    pub(crate) is_transposed: bool,
}

impl<'a> Operand<'a> {
    /// FP8, FP4 or INT4 values, and the scales that multiply them, in any strides.
    ///
    /// Unless it is [stated](Operand::with_format), the types and the scales' shape give the
    /// [`Format`]. Along K that shape has one entry for each 128 values, or one in all.
    /// Along the other axis it has one entry for each index, for each 128, or one in
    /// all. The last block of an axis may be partial, and a scalar scales the whole tensor.
    ///
    /// Every operation takes E4M3 values with such FP32 scales. [`Dequantize`](crate::Dequantize)
    /// and the products, and [`Moe`](crate::Moe) for its weights, also take:
    ///
    /// - E5M2 values, and E2M1x2 values with their pairs along K, which may be typed as U8;
    /// - E8M0 scales, which may be typed as U8, and blocks of 32 along either axis;
    /// - I32 words of four E8M0 scales along K, the first in the lowest byte;
    /// - for FP4 values, an E4M3 scale for each 16 along K, which is NVFP4;
    /// - I4x2 values, with a BF16 or FP16 scale for each 32, 64 or 128 along K of each row. U8 values
    ///   are INT4 only under a stated format. In a product, they are the `b` of a BF16 or FP16 `a`.
    pub fn scaled(values: Tensor<'a>, scales: Tensor<'a>) -> Self {
        Self { scales: Some(scales), ..values.into() }
    }

    /// States the format instead of leaving it to be inferred. Tensors that do not fit it are an
    /// error, and U8 ones take its types. [`Operand::t`] transposes it with them.
    ///
    /// ```
    /// use ferrogemm::{Format, Operand, Tensor};
    ///
    /// let (values, scales) = ([0_u8; 64], [127_u8; 2]);
    /// let bytes = Operand::scaled(Tensor::from_slice(&values, &[2, 32])?, Tensor::from_slice(&scales, &[2, 1])?);
    /// assert_eq!(bytes.with_format(Format::MXFP8).t().format()?, Some(Format::MXFP8.t()));
    /// assert!(bytes.with_format(Format::MXFP4).format().is_err());
    /// # Ok::<(), ferrogemm::Error>(())
    /// ```
    #[must_use]
    pub fn with_format(self, format: Format) -> Self {
        let values = self.values.bytes_as(format.element());
        let scales = self.scales.map(|scales| scales.bytes_as(format.scale()));
        Self { values, scales, format: Some(format), ..self }
    }

    /// The format that the tensors have, stated or else as [`Dequantize`](crate::Dequantize) reads
    /// them, or `None` for plain floats. Where several fit and mean the same, it is a named one.
    pub fn format(&self) -> Result<Option<Format>> {
        if check::FLOATS.contains(&self.values.dtype())
            && self.scales.or(self.tensor_scale).or(self.zero_points).is_none()
            && self.format.is_none()
        {
            return Ok(None);
        }
        let (Factor { scales, .. }, role, [_, rows, k]) =
            Factor::alone(self, self.values.device())?;
        Ok(self.format.or(scales.map(|scales| role.orient_format(scales.plainest_format(rows, k)))))
    }

    /// States how many values along K share a scale, which the scales' shape cannot always show:
    /// for a single word of packed scales, and in a [`KGroupedGemm`](crate::KGroupedGemm).
    #[must_use]
    pub fn scale_block(self, block: usize) -> Self {
        Self { scale_block: Some(block), ..self }
    }

    /// Multiplies NVFP4 by an FP32 scalar, or each matrix of a stack by its entry of a vector.
    #[must_use]
    pub fn tensor_scale(self, scale: Tensor<'a>) -> Self {
        Self { tensor_scale: Some(scale), ..self }
    }

    /// What INT4 subtracts from its codes in place of 8, as U8 in the shape of the scales.
    ///
    /// ```
    /// use ferrogemm::{Dequantize, Format, Operand, Stream, Tensor, TensorMut, bf16};
    ///
    /// let (codes, scale, zero_point) = ([0xf0_u8], [bf16::from_f32(0.5)], [3_u8]);
    /// let operand = Operand::scaled(Tensor::from_slice(&codes, &[1, 1])?, Tensor::from_slice(&scale, &[1, 1])?)
    ///     .zero_points(Tensor::from_slice(&zero_point, &[1, 1])?)
    ///     .with_format(Format::INT4.with_zero_points()?);
    /// let mut out = [0.0_f32; 2];
    /// Dequantize::new(operand).run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[1, 2])?)?;
    /// assert_eq!(out, [-1.5, 6.0]);
    /// # Ok::<(), ferrogemm::Error>(())
    /// ```
    #[must_use]
    pub fn zero_points(self, zero_points: Tensor<'a>) -> Self {
        Self { zero_points: Some(zero_points), ..self }
    }

    /// The operand with the last two axes of its values, scales and zero points exchanged.
    #[must_use]
    pub fn t(self) -> Self {
        let (scales, format) = (self.scales.map(Tensor::t), self.format.map(Format::t));
        let (zero_points, is_transposed) = (self.zero_points.map(Tensor::t), !self.is_transposed);
        Self { values: self.values.t(), scales, zero_points, format, is_transposed, ..self }
    }

    /// The values, as they were given.
    #[doc(hidden)]
    pub fn values(&self) -> Tensor<'a> {
        self.values
    }

    /// Their scales.
    #[doc(hidden)]
    pub fn scales(&self) -> Option<Tensor<'a>> {
        self.scales
    }

    /// The type of the values. This is the one place where raw bytes are taken for FP4.
    pub(crate) fn element(&self) -> DType {
        self.values.bytes_as(DType::E2M1x2).dtype()
    }

    /// How many numbers along K each element of the values holds.
    #[doc(hidden)]
    pub fn values_per_element(&self) -> usize {
        self.element().values_per_element()
    }

    /// The elements that hold `k` values, where `k` is that of the `other` factor.
    pub(crate) fn stored_depth(
        &self,
        k: usize,
        name: &'static str,
        other: &Tensor<'_>,
    ) -> Result<usize> {
        if !k.is_multiple_of(self.values_per_element()) {
            return Err(check::wrong_shape(name, "an even K, to meet pairs of FP4 or INT4", other));
        }
        Ok(k / self.values_per_element())
    }

    /// The K of one scale: as stated, if any format has that, or else as is usual for such scales.
    pub(crate) fn usual_block(&self, role: Role) -> usize {
        let of_format = self.format.map(|format| role.order(format.block())[1].min(SCALE_BLOCK));
        let stated = self.scale_block.or(of_format);
        let stated = stated.filter(|block| [SCALE_BLOCK, MX_BLOCK].contains(block));
        stated.unwrap_or(match self.scales.map(|scales| scales.dtype()) {
            None | Some(DType::F32) => SCALE_BLOCK,
            Some(DType::E4M3) => NV_BLOCK,
            Some(_) => MX_BLOCK,
        })
    }

    /// The operand as a factor whose K is the axis that its blocks run along.
    pub(crate) fn own_role(&self) -> Role {
        let scales = self.scales.as_ref().map_or(&[][..], Tensor::shape);
        let runs_down = match (self.format, self.values.shape(), scales) {
            (Some(format), ..) => !format.runs_along_rows(),
            _ if self.element() == DType::I4x2 => self.is_transposed,
            (None, &[.., rows, cols], &[.., down, across]) => {
                match (down == rows, across == cols) {
                    (true, false) => rows == 1 && self.has_only_row_blocks(cols, across),
                    (false, true) => !(cols == 1 && self.has_only_row_blocks(rows, down)),
                    // A single element along K has as many scales.
                    (true, true) if rows > 1 => false,
                    (true, true) if rows == 1 && cols > 1 => true,
                    _ => self.has_transposed_pairs(),
                }
            }
            _ => self.has_transposed_pairs(),
        };
        Role { k_is_last: !runs_down, ..Role::ALONE }
    }

    /// Whether so many scales suit an axis of `size` elements as blocks of rows, but not as K.
    fn has_only_row_blocks(&self, size: usize, entries: usize) -> bool {
        const USUAL: &[usize] = &[MX_BLOCK, SCALE_BLOCK, Format::WHOLE];
        let k_blocks = match self.scales.map(|scales| scales.dtype()) {
            Some(DType::E4M3) => &[NV_BLOCK],
            Some(DType::I32) => &[PER_WORD * MX_BLOCK, PER_WORD * SCALE_BLOCK][..],
            _ => USUAL,
        };
        let fit = |size: usize, blocks: &[usize]| {
            blocks.iter().any(|&block| size.div_ceil(block) == entries)
        };
        fit(size, USUAL) && !fit(size.saturating_mul(self.values_per_element()), k_blocks)
    }

    /// Whether pairs of FP4 lay along contiguous rows until [`Operand::t`] turned them.
    fn has_transposed_pairs(&self) -> bool {
        let values = Matrices::of(&self.values);
        self.is_transposed
            && self.element() == DType::E2M1x2
            && (values.row_stride <= 1 || values.col_stride == 0)
    }

    /// The tensors have the types of the stated format, if there is one. Only INT4 has zero points.
    pub(crate) fn check_stated_types(&self, role: Role) -> Result<()> {
        if self.zero_points.is_some() && self.values.dtype() != DType::I4x2 {
            return Err(Error::invalid("zero_points", "none except for INT4", "a tensor"));
        }
        let Some(format) = self.format else { return Ok(()) };
        let misfit = |name, dtype: DType, found: &str| {
            Err(Error::invalid(name, format!("type {dtype}, for the format {format}"), found))
        };
        if self.values.dtype() != format.element() {
            return misfit(role.values, format.element(), self.values.dtype().name());
        }
        match self.scales.map(|scales| scales.dtype()) {
            Some(DType::I32) if format.scale() == DType::E8M0 => Ok(()),
            Some(dtype) if dtype == format.scale() => Ok(()),
            found => misfit(role.scales, format.scale(), found.map_or("none", DType::name)),
        }
    }

    /// An output shares no memory with the values or any scales.
    pub(crate) fn check_disjoint(&self, role: Role, out: &Tensor<'_>) -> Result<()> {
        let parts = [
            (role.values, Some(&self.values)),
            (role.scales, self.scales.as_ref()),
            ("tensor_scale", self.tensor_scale.as_ref()),
            ("zero_points", self.zero_points.as_ref()),
        ];
        check::disjoint("out", out, &parts)
    }

    pub(crate) fn refuse_tensor_scale(&self) -> Result<()> {
        match self.tensor_scale {
            Some(_) => Err(Error::invalid("tensor_scale", "none except for NVFP4", "a tensor")),
            None => Ok(()),
        }
    }
}

impl<'a> From<Tensor<'a>> for Operand<'a> {
    fn from(values: Tensor<'a>) -> Self {
        Self {
            values,
            scales: None,
            tensor_scale: None,
            zero_points: None,
            scale_block: None,
            format: None,
            is_transposed: false,
        }
    }
}
