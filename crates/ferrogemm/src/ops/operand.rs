//! A factor of a product: values, with scales if they are FP8.

use super::check;
use super::matrices::Matrices;
use crate::{DType, Device, Error, Result, Tensor};

/// Values along K that share a scale, and the other side of a square block.
pub(crate) const SCALE_BLOCK: usize = 128;

/// One factor of a product. BF16 and FP16 tensors convert with `into`.
#[derive(Clone, Copy, Debug)]
pub struct Operand<'a> {
    pub(crate) values: Tensor<'a>,
    pub(crate) scales: Option<Tensor<'a>>,
}

impl<'a> Operand<'a> {
    /// E4M3 values, and the FP32 scales that multiply them, in any strides.
    ///
    /// The scales' shape gives the blocks. Along K it has one entry for each 128 values, or one
    /// in all. Along the other axis it has one entry for each index, for each 128, or one in
    /// all. The last block of an axis may be partial, and a scalar scales the whole tensor.
    pub fn scaled(values: Tensor<'a>, scales: Tensor<'a>) -> Self {
        Self { values, scales: Some(scales) }
    }

    /// The operand with the last two axes of its values and scales exchanged.
    #[must_use]
    pub fn t(self) -> Self {
        Self { values: self.values.t(), scales: self.scales.map(Tensor::t) }
    }
}

impl<'a> From<Tensor<'a>> for Operand<'a> {
    fn from(values: Tensor<'a>) -> Self {
        Self { values, scales: None }
    }
}

/// Validated scales. Value (batch, row, k) takes entry (batch, row / `rows_per_scale`, k / 128);
/// strides of zero make one entry serve a whole axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scales {
    pub entries: Matrices,
    /// 1 or 128.
    pub rows_per_scale: usize,
}

/// A validated operand. Its rows run along M or N and its columns along K, for either factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Factor {
    pub values: Matrices,
    /// Present exactly when the values are FP8.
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
    /// Checks an operand whose values are known to have two or three axes.
    pub fn new(operand: &Operand<'_>, role: Role, device: Device) -> Result<Self> {
        Self::with_scales_for(operand, operand.values.shape(), role, device)
    }

    /// As [`Factor::new`], where the scales must suit values of this shape.
    pub fn with_scales_for(
        operand: &Operand<'_>,
        shape: &[usize],
        role: Role,
        device: Device,
    ) -> Result<Self> {
        check::input(
            role.values,
            &operand.values,
            device,
            &[DType::E4M3, DType::BF16, DType::F16],
        )?;
        let dtype = operand.values.dtype();
        let scales = match (&operand.scales, dtype == DType::E4M3) {
            (Some(scales), true) => Some(Scales::new(scales, shape, role, device)?),
            (None, false) => None,
            (None, true) => {
                return Err(Error::invalid(role.scales, "scales for e4m3 values", "none"));
            }
            (Some(_), false) => {
                return Err(Error::invalid(
                    role.scales,
                    format!("none for {dtype} values"),
                    "a tensor",
                ));
            }
        };
        Ok(Self { values: role.orient(Matrices::of(&operand.values)), scales })
    }

    /// `len` entries of the batch, from `first` on.
    pub fn entries(self, first: usize, len: usize) -> Self {
        let part = |stack: Matrices| stack.window([first, 0, 0], [len, usize::MAX, usize::MAX]);
        let scales = self.scales.map(|scales| Scales { entries: part(scales.entries), ..scales });
        Self { values: part(self.values), scales }
    }
}

impl Role {
    fn orient(self, matrices: Matrices) -> Matrices {
        if self.k_is_last { matrices } else { matrices.transposed() }
    }

    /// Swaps between a shape's own order and (rows, K).
    pub fn order<T>(self, [first, second]: [T; 2]) -> [T; 2] {
        if self.k_is_last { [first, second] } else { [second, first] }
    }
}

impl Scales {
    fn new(scales: &Tensor<'_>, values: &[usize], role: Role, device: Device) -> Result<Self> {
        check::input(role.scales, scales, device, &[DType::F32])?;
        let entries = role.orient(Matrices::of(scales));
        if scales.shape().len() <= values.len() && scales.shape().iter().all(|&size| size == 1) {
            return Ok(Self { entries, rows_per_scale: SCALE_BLOCK });
        }
        let (batch, matrix) = values.split_at(values.len() - 2);
        let [rows, k] = role.order([matrix[0], matrix[1]]);
        let (row_blocks, k_blocks) = (rows.div_ceil(SCALE_BLOCK), k.div_ceil(SCALE_BLOCK));
        if let Some(&[first, second]) = scales.shape().strip_prefix(batch) {
            let [along_rows, along_k] = role.order([first, second]);
            if along_k == k_blocks || along_k == 1 {
                if along_rows == row_blocks || along_rows == 1 {
                    return Ok(Self { entries, rows_per_scale: SCALE_BLOCK });
                } else if along_rows == rows {
                    return Ok(Self { entries, rows_per_scale: 1 });
                }
            }
        }
        let describe = |sizes| [batch, &role.order(sizes)].concat();
        let expected = format!(
            "shape {:?}, {:?}, {:?} or a scalar, for values of shape {values:?}",
            describe([rows, k_blocks]),
            describe([row_blocks, k_blocks]),
            describe([rows, 1]),
        );
        Err(check::wrong_shape(role.scales, expected, scales))
    }
}
