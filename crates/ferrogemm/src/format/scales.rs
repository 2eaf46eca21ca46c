//! Which values each scale of an operand multiplies: the one place that infers a format.

use super::{Factor, Format, MX_BLOCK, NV_BLOCK, Operand, PER_WORD, Role, SCALE_BLOCK, int4};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Result, Tensor};

/// Validated scales. Value (batch, row, k) takes scale (batch, row / `rows_per_scale`,
/// k / `k_per_scale`); strides of zero make one entry serve a whole axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scales {
    /// Of the format's type, or I32 words of four E8M0 scales along K.
    pub entries: Matrices,
    /// Its columns run along K. An axis with one entry counts as blocks of 128, never as a whole,
    /// so that it needs no kernel of its own.
    pub format: Format,
    /// A second FP32 factor for each matrix, if the format takes one.
    pub of_tensor: Option<Matrices>,
    /// A byte beside each entry, exactly if the format has them.
    pub zero_points: Option<Matrices>,
    /// Whether memory of the library's own fills the last row up to a whole word.
    pub is_padded: bool,
}

/// Why an operand was refused.
pub(crate) enum Misfit {
    /// The shape of its scales, which a caller that has reordered the axes describes anew.
    ScaleShape(Error),
    Other(Error),
}

impl From<Error> for Misfit {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Misfit> for Error {
    fn from((Misfit::ScaleShape(error) | Misfit::Other(error)): Misfit) -> Self {
        error
    }
}

impl Scales {
    pub fn of(entries: Matrices, format: Format) -> Self {
        Self { entries, format, of_tensor: None, zero_points: None, is_padded: false }
    }

    /// The same `part` of each tensor that has an entry for each block.
    pub fn of_blocks(self, part: impl Fn(Matrices) -> Matrices) -> Self {
        Self { entries: part(self.entries), zero_points: self.zero_points.map(part), ..self }
    }

    /// 1, 32 or 128.
    pub fn rows_per_scale(&self) -> usize {
        self.format.block()[0]
    }

    /// 16, 32, 64 or 128 in a product, and perhaps 1 outside.
    pub fn k_per_scale(&self) -> usize {
        self.format.block()[1]
    }

    /// The type of one scale.
    pub fn dtype(&self) -> DType {
        self.format.scale()
    }

    /// How many scales along K each entry holds.
    pub fn per_entry(&self) -> usize {
        scales_per_entry(self.entries.dtype)
    }

    /// Whether the values are E4M3 in blocks of 1x128 or 128x128, whatever the scales' type.
    pub fn has_fp8_blocks(&self) -> bool {
        self.format.element() == DType::E4M3
            && self.k_per_scale() == SCALE_BLOCK
            && self.rows_per_scale() != MX_BLOCK
    }

    /// The format as a person would name it, for a `[rows, k]` matrix.
    pub(super) fn plainest_format(&self, rows: usize, k: usize) -> Format {
        let (Format { element, scale, .. }, entries) = (self.format, self.entries);
        if element == DType::I4x2 {
            return self.format;
        }
        let side =
            |size, side, stride| if stride == 0 && size > side { Format::WHOLE } else { side };
        // A single word has no stride, but holds several scales.
        let k_stride = entries.col_stride + self.per_entry() - 1;
        let block = [
            side(rows, self.rows_per_scale(), entries.row_stride),
            side(k, self.k_per_scale(), k_stride),
        ];
        let exact = Format::of(element, scale, block);
        let mut named = Format::NAMED.iter().map(|named| named.1);
        let is_alike = |named: &Format| {
            (named.element, named.scale) == (element, scale)
                && named.scale_shape(rows, k) == exact.scale_shape(rows, k)
        };
        named.find(is_alike).unwrap_or(exact)
    }

    pub(super) fn are_block_fp8(&self) -> bool {
        self.has_fp8_blocks() && self.dtype() == DType::F32
    }

    /// Checks the operand's `scales` against values of this shape, as they are stored.
    pub(super) fn new(
        operand: &Operand<'_>,
        scales: &Tensor<'_>,
        values: &[usize],
        role: Role,
        device: Device,
    ) -> std::result::Result<Self, Misfit> {
        if operand.values.dtype() == DType::U8 && int4::SCALE_TYPES.contains(&scales.dtype()) {
            let expected =
                "type f32, e8m0, u8, i32 or e4m3 for FP4, or else a stated format of INT4";
            return Err(
                Error::invalid(scales.name_or(role.scales), expected, scales.dtype()).into()
            );
        }
        check::input(role.scales, scales, device, Factor::scale_types(operand.element()))?;
        if operand.element() == DType::I4x2 {
            return int4::scales(operand, scales, values, role, device);
        }
        let entries = role.orient(Matrices::of(&scales.bytes_as(DType::E8M0)));
        let (batch, matrix) = values.split_at(values.len() - 2);
        let [rows, stored_k] = role.order([matrix[0], matrix[1]]);
        let grid = Grid { rows, k: stored_k * operand.values_per_element(), entry: entries.dtype };
        let blocks: &[usize] = &[SCALE_BLOCK, MX_BLOCK];
        let k_blocks = if grid.entry == DType::E4M3 { &[NV_BLOCK] } else { blocks };
        let k_blocks = match &operand.scale_block {
            None => k_blocks,
            Some(block) if k_blocks.contains(block) => std::slice::from_ref(block),
            Some(block) => {
                let expected = format!("one of {k_blocks:?}");
                return Err(Error::invalid("scale_block", expected, block).into());
            }
        };

        let sizes = match scales.shape().strip_prefix(batch) {
            Some(&[first, second]) => Some(role.order([first, second])),
            _ => (is_scalar(scales, values) && grid.may_broadcast()).then_some([1, 1]),
        };
        let stated = operand.format.map(|format| role.orient_format(format));
        if let Some(format) = stated.filter(|&format| !grid.takes(format, blocks, k_blocks)) {
            let taken = format!("a format whose blocks run along K, {k_blocks:?} at a time");
            let found = role.orient_format(format);
            let is_contradicted = operand.scale_block.is_some() && format.runs_along_rows();
            return Err(Misfit::Other(match is_contradicted {
                true => Error::invalid(role.values, taken, found),
                false => Error::unsupported(role.values, taken, found),
            }));
        }
        let block = sizes.and_then(|sizes| match stated {
            Some(format) => grid.stated_block(sizes, format),
            None => grid.inferred_block(sizes, blocks, k_blocks),
        });
        let Some(block) = block else {
            let describe = |sizes| format!("{:?}", [batch, &role.order(sizes)].concat());
            let shapes = match stated {
                Some(format) => {
                    format!("{} in {}", describe(grid.entries(format)), role.orient_format(format))
                }
                None => grid.describe_shapes(k_blocks, describe),
            };
            let expected = format!("shape {shapes}, for values of shape {values:?}");
            return Err(Misfit::ScaleShape(check::wrong_shape(role.scales, expected, scales)));
        };
        let is_ambiguous = stated.is_none() && k_blocks.len() > 1;
        if grid.entry == DType::I32
            && is_ambiguous
            && (MX_BLOCK + 1..=SCALE_BLOCK).contains(&grid.k)
        {
            let expected =
                format!("unpacked scales, since for K = {} a word fits two block sizes", grid.k);
            return Err(Error::invalid(role.scales, expected, "packed ones").into());
        }
        let scale = if grid.entry == DType::I32 { DType::E8M0 } else { grid.entry };
        let format = Format::of(operand.element(), scale, block);
        let of_tensor = match &operand.tensor_scale {
            Some(scale) if format.takes_tensor_scale() => Some(tensor_scale(scale, batch, device)?),
            _ => None,
        };
        Ok(Self { of_tensor, ..Self::of(entries, format) })
    }

    /// The scales of E4M3 values, if they are FP32 with one for each index or each 128 of both axes.
    pub(super) fn fp8_along_either_axis(
        operand: &Operand<'_>,
        device: Device,
    ) -> Result<Option<Self>> {
        let values = operand.values.shape();
        let Some(scales) = operand
            .scales
            .filter(|scales| (operand.values.dtype(), scales.dtype()) == (DType::E4M3, DType::F32))
        else {
            return Ok(None);
        };
        let Some((batch, &[rows, cols])) = values.split_last_chunk() else { return Ok(None) };
        let sizes = match scales.shape().strip_prefix(batch) {
            _ if is_scalar(&scales, values) => [1, 1],
            Some(&[down, across]) => [down, across],
            _ => return Ok(None),
        };
        let side = |size: usize, entries: usize| {
            let is_blocked = entries == 1 || entries == size.div_ceil(SCALE_BLOCK);
            if is_blocked { Some(SCALE_BLOCK) } else { (entries == size).then_some(1) }
        };
        let fits = operand.format.is_none_or(|format| format.scale_shape(rows, cols) == sizes);
        let (true, Some(down), Some(across)) = (fits, side(rows, sizes[0]), side(cols, sizes[1]))
        else {
            return Ok(None);
        };
        check::input("scales", &scales, device, &[DType::F32])?;
        let format = Format::of(DType::E4M3, DType::F32, [down, across]);
        Ok(Some(Self::of(Matrices::of(&scales), format)))
    }
}

fn is_scalar(scales: &Tensor<'_>, values: &[usize]) -> bool {
    scales.shape().len() <= values.len() && scales.shape().iter().all(|&size| size == 1)
}

/// A matrix of values, and the type of the entries that hold its scales.
#[derive(Clone, Copy)]
struct Grid {
    rows: usize,
    k: usize,
    entry: DType,
}

impl Grid {
    fn may_broadcast(self) -> bool {
        matches!(self.entry, DType::F32 | DType::E8M0)
    }

    fn entries_along_k(self, block: usize) -> usize {
        self.k.div_ceil(block * scales_per_entry(self.entry))
    }

    fn entries(self, format: Format) -> [usize; 2] {
        let [down, across] = format.scale_shape(self.rows, self.k);
        [down, across.div_ceil(scales_per_entry(self.entry))]
    }

    fn takes(self, format: Format, row_blocks: &[usize], k_blocks: &[usize]) -> bool {
        let [rows, k] = format.block().map(|side| side.min(SCALE_BLOCK));
        format.runs_along_rows()
            && (rows == 1 || row_blocks.contains(&rows))
            && k_blocks.contains(&k)
            && (format.block()[1] != Format::WHOLE || self.may_broadcast())
    }

    fn stated_block(self, sizes: [usize; 2], format: Format) -> Option<[usize; 2]> {
        let [rows, k] = format.block().map(|side| side.min(SCALE_BLOCK));
        (sizes == self.entries(format))
            .then_some([if sizes[0] > 1 { rows } else { SCALE_BLOCK }, k])
    }

    /// The first of the blocks that fits each axis.
    fn inferred_block(
        self,
        [down, across]: [usize; 2],
        row_blocks: &[usize],
        k_blocks: &[usize],
    ) -> Option<[usize; 2]> {
        let fits_rows = |&&block: &&usize| down == 1 || down == self.rows.div_ceil(block);
        let fits_k = |&&block: &&usize| {
            across == self.entries_along_k(block) || (across == 1 && self.may_broadcast())
        };
        Some([*row_blocks.iter().chain(&[1]).find(fits_rows)?, *k_blocks.iter().find(fits_k)?])
    }

    fn describe_shapes(
        self,
        k_blocks: &[usize],
        describe: impl Fn([usize; 2]) -> String,
    ) -> String {
        let for_each_row = |&block| describe([self.rows, self.entries_along_k(block)]);
        let mut shapes: Vec<_> = k_blocks.iter().map(for_each_row).collect();
        if self.may_broadcast() {
            shapes.push(describe([self.rows, self.k].map(|size| size.div_ceil(SCALE_BLOCK))));
            shapes.push(describe([self.rows, 1]) + " or a scalar");
        }
        shapes.join(", ")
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
