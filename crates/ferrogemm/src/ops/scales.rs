//! Which values each scale of an operand multiplies.

use super::check;
use super::matrices::Matrices;
use super::operand::{Operand, Role, SCALE_BLOCK};
use super::pack_scales::PER_WORD;
use crate::{DType, Device, Error, Result, Tensor};

/// Values that share a scale in the MX formats.
pub(crate) const MX_BLOCK: usize = 32;
/// Values that share a scale in NVFP4.
pub(crate) const NV_BLOCK: usize = 16;

/// Validated scales. Value (batch, row, k) takes scale (batch, row / `rows_per_scale`,
/// k / `k_per_scale`); strides of zero make one entry serve a whole axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scales {
    /// FP32, E8M0 or E4M3 scales, or I32 words of four E8M0 scales along K.
    pub entries: Matrices,
    /// 1, 32 or 128.
    pub rows_per_scale: usize,
    /// 16 for E4M3 scales, else 32 or 128.
    pub k_per_scale: usize,
    /// A second FP32 factor for each matrix, which only E4M3 scales may have.
    pub of_tensor: Option<Matrices>,
}

/// The formats that an operation takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Formats {
    /// BF16, FP16, and E4M3 with FP32 scales for each 128 of K.
    BlockFp8,
    All,
}

impl Formats {
    /// The types of values.
    pub fn values(self) -> &'static [DType] {
        use DType::{BF16, E4M3, E5M2, F16, U8};
        if self == Self::BlockFp8 { &[E4M3, BF16, F16] } else { &[E4M3, BF16, F16, E5M2, U8] }
    }

    /// The types of scales for such values.
    pub fn scales(self, values: DType) -> &'static [DType] {
        use DType::{E4M3, E8M0, F32, I32, U8};
        match (self, values) {
            (Self::BlockFp8, _) => &[F32],
            (Self::All, U8) => &[F32, E8M0, U8, I32, E4M3],
            (Self::All, _) => &[F32, E8M0, U8, I32],
        }
    }
}

impl Scales {
    /// FP32 scales for 1x128 or 128x128 values.
    pub fn block_fp8(entries: Matrices, rows_per_scale: usize) -> Self {
        Self { entries, rows_per_scale, k_per_scale: SCALE_BLOCK, of_tensor: None }
    }

    /// Whether the blocks are those of [`Scales::block_fp8`].
    pub fn has_fp8_blocks(&self) -> bool {
        self.k_per_scale == SCALE_BLOCK && self.rows_per_scale != MX_BLOCK
    }

    /// The type of one scale.
    pub fn dtype(&self) -> DType {
        if self.entries.dtype == DType::I32 { DType::E8M0 } else { self.entries.dtype }
    }

    /// How many scales along K each entry holds.
    pub fn per_entry(&self) -> usize {
        scales_per_entry(self.entries.dtype)
    }

    /// Checks the operand's `scales` against values of this shape, as they are stored.
    pub fn new(
        operand: &Operand<'_>,
        scales: &Tensor<'_>,
        values: &[usize],
        role: Role,
        device: Device,
        formats: Formats,
    ) -> Result<Self> {
        use DType::{E4M3, E8M0, F32, I32, U8};
        let blocks: &[usize] =
            if formats == Formats::BlockFp8 { &[SCALE_BLOCK] } else { &[SCALE_BLOCK, MX_BLOCK] };
        check::input(role.scales, scales, device, formats.scales(operand.values.dtype()))?;
        let dtype = if scales.dtype() == U8 { E8M0 } else { scales.dtype() };
        let entries = Matrices { dtype, ..role.orient(Matrices::of(scales)) };
        let (batch, matrix) = values.split_at(values.len() - 2);
        let [rows, k] = role.order([matrix[0], matrix[1]]);
        let k = k * operand.values_per_element();
        let k_blocks = if dtype == E4M3 { &[NV_BLOCK] } else { blocks };
        let k_blocks = match &operand.scale_block {
            None => k_blocks,
            Some(block) if k_blocks.contains(block) => std::slice::from_ref(block),
            Some(block) => {
                return Err(Error::invalid("scale_block", format!("one of {k_blocks:?}"), block));
            }
        };
        let entries_along_k = |block: usize| k.div_ceil(block * scales_per_entry(dtype));

        let may_broadcast = matches!(dtype, F32 | E8M0);
        let is_scalar =
            scales.shape().len() <= values.len() && scales.shape().iter().all(|&size| size == 1);
        let sizes = match scales.shape().strip_prefix(batch) {
            Some(&[first, second]) => Some(role.order([first, second])),
            _ => (is_scalar && may_broadcast).then_some([1, 1]),
        };
        let steps = sizes.and_then(|[along_rows, along_k]| {
            let mut row_blocks = blocks.iter().chain(&[1]);
            let down =
                row_blocks.find(|&&block| along_rows == 1 || along_rows == rows.div_ceil(block));
            let fits = |&&block: &&usize| {
                along_k == entries_along_k(block) || (along_k == 1 && may_broadcast)
            };
            down.zip(k_blocks.iter().find(fits))
        });
        let Some((&rows_per_scale, &k_per_scale)) = steps else {
            let describe = |sizes| format!("{:?}", [batch, &role.order(sizes)].concat());
            let mut shapes: Vec<_> =
                k_blocks.iter().map(|&block| describe([rows, entries_along_k(block)])).collect();
            if may_broadcast {
                shapes.push(describe([rows, k].map(|size| size.div_ceil(SCALE_BLOCK))));
                shapes.push(describe([rows, 1]) + " or a scalar");
            }
            let expected = format!("shape {}, for values of shape {values:?}", shapes.join(", "));
            return Err(check::wrong_shape(role.scales, expected, scales));
        };
        if dtype == I32 && k_blocks.len() > 1 && (MX_BLOCK + 1..=SCALE_BLOCK).contains(&k) {
            let expected =
                format!("unpacked scales, since for K = {k} a word fits two block sizes");
            return Err(Error::invalid(role.scales, expected, "packed ones"));
        }
        let of_tensor = match &operand.tensor_scale {
            Some(scale) if dtype == E4M3 => Some(tensor_scale(scale, batch, device)?),
            _ => None,
        };
        Ok(Self { entries, rows_per_scale, k_per_scale, of_tensor })
    }
}

/// Four for words of packed scales.
pub(crate) fn scales_per_entry(scales: DType) -> usize {
    if scales == DType::I32 { PER_WORD } else { 1 }
}

/// Checks one FP32 number for all matrices of a `batch`, or one for each.
pub(crate) fn tensor_scale(
    scale: &Tensor<'_>,
    batch: &[usize],
    device: Device,
) -> Result<Matrices> {
    check::input("tensor_scale", scale, device, &[DType::F32])?;
    if scale.shape() != batch && scale.shape().iter().any(|&size| size != 1) {
        let expected = match batch {
            [] => "a scalar".into(),
            _ => format!("a scalar or shape {batch:?}"),
        };
        return Err(check::wrong_shape("tensor_scale", expected, scale));
    }
    let vector = Matrices::of(scale);
    Ok(Matrices { batch_stride: vector.col_stride, col_stride: 0, ..vector })
}
