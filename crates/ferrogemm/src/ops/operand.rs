//! A factor of a product: values, with scales if they are FP8 or FP4.

use super::check;
use super::matrices::Matrices;
pub(crate) use super::scales::Scales;
use super::scales::{Formats, MX_BLOCK, NV_BLOCK};
use crate::{DType, Device, Error, Result, Tensor};

/// Values along K that share a scale, and the other side of a square block.
pub(crate) const SCALE_BLOCK: usize = 128;

/// One factor of a product. BF16 and FP16 tensors convert with `into`.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) values: Tensor<'a>,
    pub(crate) scales: Option<Tensor<'a>>,
    pub(crate) tensor_scale: Option<Tensor<'a>>,
    /// The K of one scale, where the caller has stated it.
    pub(crate) scale_block: Option<usize>,
}

impl<'a> Operand<'a> {
    /// FP8 or FP4 values, and the scales that multiply them, in any strides.
    ///
    /// The scales' shape gives the blocks. Along K it has one entry for each 128 values, or one
    /// in all. Along the other axis it has one entry for each index, for each 128, or one in
    /// all. The last block of an axis may be partial, and a scalar scales the whole tensor.
    ///
    /// Every operation takes E4M3 values with such FP32 scales. [`Dequantize`](crate::Dequantize)
    /// and the products, but not [`Moe`](crate::Moe), also take:
    ///
    /// - E5M2 values, and U8 values that each hold two FP4 numbers along K, the first in the low half;
    /// - E8M0 scales, which may be typed as U8, and blocks of 32 along either axis;
    /// - I32 words of four E8M0 scales along K, the first in the lowest byte;
    /// - for FP4 values, an E4M3 scale for each 16 along K, which is NVFP4.
    pub fn scaled(values: Tensor<'a>, scales: Tensor<'a>) -> Self {
        Self { scales: Some(scales), ..values.into() }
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

    /// The operand with the last two axes of its values and scales exchanged.
    #[must_use]
    pub fn t(self) -> Self {
        Self { values: self.values.t(), scales: self.scales.map(Tensor::t), ..self }
    }

    /// How many numbers along K each element of the values holds.
    #[doc(hidden)]
    pub fn values_per_element(&self) -> usize {
        values_per_element(self.values.dtype())
    }

    /// The elements that hold `k` values, where `k` is that of the `other` factor.
    pub(crate) fn stored_depth(
        &self,
        k: usize,
        name: &'static str,
        other: &Tensor<'_>,
    ) -> Result<usize> {
        if !k.is_multiple_of(self.values_per_element()) {
            return Err(check::wrong_shape(name, "an even K, to meet pairs of FP4", other));
        }
        Ok(k / self.values_per_element())
    }

    /// The K of one scale: as stated, if any format has that, or else as is usual for such scales.
    pub(crate) fn usual_block(&self) -> usize {
        let stated = self.scale_block.filter(|block| [SCALE_BLOCK, MX_BLOCK].contains(block));
        stated.unwrap_or(match self.scales.map(|scales| scales.dtype()) {
            None | Some(DType::F32) => SCALE_BLOCK,
            Some(DType::E4M3) => NV_BLOCK,
            Some(_) => MX_BLOCK,
        })
    }

    pub(crate) fn refuse_tensor_scale(&self) -> Result<()> {
        match self.tensor_scale {
            Some(_) => Err(Error::invalid("tensor_scale", "none except for NVFP4", "a tensor")),
            None => Ok(()),
        }
    }
}

/// Two for pairs of FP4.
pub(crate) fn values_per_element(values: DType) -> usize {
    if values == DType::U8 { 2 } else { 1 }
}

impl<'a> From<Tensor<'a>> for Operand<'a> {
    fn from(values: Tensor<'a>) -> Self {
        Self { values, scales: None, tensor_scale: None, scale_block: None }
    }
}

/// A validated operand. Its rows run along M or N and its columns along K, for either factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Factor {
    pub values: Matrices,
    /// Present exactly when the values are FP8 or FP4.
    pub scales: Option<Scales>,
}

/// Which factor an operand is: what messages call it, and where its K axis lies.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub values: &'static str,
    pub scales: &'static str,
    pub k_is_last: bool,
}

impl Role {
    pub const A: Self = Self { values: "a", scales: "a's scales", k_is_last: true };
    pub const B: Self = Self { values: "b", scales: "b's scales", k_is_last: false };
}

impl Factor {
    /// Checks a plain or block-FP8 operand whose values are known to have two or three axes.
    pub fn new(operand: &Operand<'_>, role: Role, device: Device) -> Result<Self> {
        Self::of_formats(operand, operand.values.shape(), role, device, Formats::BlockFp8)
    }

    /// As [`Factor::new`], for every format.
    pub fn of_any_format(operand: &Operand<'_>, role: Role, device: Device) -> Result<Self> {
        Self::of_formats(operand, operand.values.shape(), role, device, Formats::All)
    }

    /// Both factors of a product in any formats. A plain `b` needs an `a` of its own type.
    pub fn pair(a: &Operand<'_>, b: &Operand<'_>, device: Device) -> Result<[Self; 2]> {
        let a_factor = Self::of_any_format(a, Role::A, device)?;
        if b.scales.is_none() {
            check::input("b", &b.values, device, &[a.values.dtype()])?;
        }
        Ok([a_factor, Self::of_any_format(b, Role::B, device)?])
    }

    /// As [`Factor::new`], where the scales must suit values of this shape.
    pub fn of_formats(
        operand: &Operand<'_>,
        shape: &[usize],
        role: Role,
        device: Device,
        formats: Formats,
    ) -> Result<Self> {
        check::input(role.values, &operand.values, device, formats.values())?;
        let dtype = operand.values.dtype();
        if dtype == DType::U8 && shape[shape.len() - role.order([2, 1])[1]] > check::MAX_AXIS / 2 {
            let expected = format!("a K of at most {}", check::MAX_AXIS);
            return Err(check::wrong_shape(role.values, expected, &operand.values));
        }
        let scales = match (&operand.scales, dtype.size() == 1) {
            (Some(scales), true) => {
                Some(Scales::new(operand, scales, shape, role, device, formats)?)
            }
            (None, false) => None,
            (None, true) => {
                let expected = format!("scales for {dtype} values");
                return Err(Error::invalid(role.scales, expected, "none"));
            }
            (Some(_), false) => {
                let expected = format!("none for {dtype} values");
                return Err(Error::invalid(role.scales, expected, "a tensor"));
            }
        };
        if scales.is_none_or(|scales| scales.of_tensor.is_none()) {
            operand.refuse_tensor_scale()?;
        }
        Ok(Self { values: role.orient(Matrices::of(&operand.values)), scales })
    }

    /// Whether [`Factor::new`] would have taken it.
    pub fn is_plain_or_block_fp8(&self) -> bool {
        self.scales.is_none_or(|scales| {
            (self.values.dtype, scales.entries.dtype) == (DType::E4M3, DType::F32)
                && scales.has_fp8_blocks()
        })
    }

    /// `len` entries of the batch, from `first` on.
    pub fn entries(self, first: usize, len: usize) -> Self {
        let part = |stack: Matrices| stack.window([first, 0, 0], [len, usize::MAX, usize::MAX]);
        let scales = self.scales.map(|scales| Scales {
            entries: part(scales.entries),
            of_tensor: scales.of_tensor.map(part),
            ..scales
        });
        Self { values: part(self.values), scales }
    }
}

impl Role {
    pub fn orient(self, matrices: Matrices) -> Matrices {
        if self.k_is_last { matrices } else { matrices.transposed() }
    }

    /// Swaps between a shape's own order and (rows, K).
    pub fn order<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        if self.k_is_last { [first, second] } else { [second, first] }
    }
}
