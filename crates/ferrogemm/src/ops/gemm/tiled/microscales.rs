//! Operands whose small scales a tiled kernel takes as they are: both for Blackwell's tensor cores,
//! or four-bit weights on Hopper.

use crate::device::KernelPath;
use crate::format::{MX_BLOCK, Scales};
use crate::kernel::LINE_BYTES;
use crate::ops::gemm::job::Product;
use crate::tensor::Matrices;
use crate::{DType, Format};

pub(crate) const WORD_BYTES: usize = 4;

/// An operand whose E8M0 scales the kernel applies. The problem's input is then `E2M1x2` if both
/// operands are FP4 that stays packed, and otherwise `E4M3`, for a byte to each value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Microscales {
    /// E4M3, E5M2, or E2M1x2.
    pub element: DType,
    /// The rows, and the values along K, that take the same scale.
    pub rows: u32,
    pub depth: u32,
}

/// The problem's input type and each side's scales, if the hardware can take the operands.
pub(crate) fn describe(product: &Product, path: KernelPath) -> Option<(DType, [Microscales; 2])> {
    if path != KernelPath::Blackwell {
        return None;
    }
    let sides = [(product.a, product.m), (product.b, product.n)].map(|(factor, len)| {
        let scales = factor.scales.filter(|scales| scales.dtype() == DType::E8M0)?;
        // A single row shares its kernel with two rows.
        let rows = if len == 1 { 1 } else { scales.rows_per_scale() as u32 };
        Some(Microscales { element: factor.values.dtype, rows, depth: scales.k_per_scale() as u32 })
    });
    let sides = [sides[0]?, sides[1]?];
    let is_fp4 = |side: &Microscales| side.element == DType::E2M1x2;
    if sides.iter().all(|side| is_fp4(side) && side.depth == MX_BLOCK as u32) {
        return Some((DType::E2M1x2, sides));
    }
    // Otherwise TMA pads FP4 to a byte a value, which it does only for whole lines.
    let has_whole_lines = product.k.is_multiple_of(LINE_BYTES as usize);
    (has_whole_lines || !sides.iter().any(is_fp4)).then_some((DType::E4M3, sides))
}

/// The weights' format, if it has four bits and the path converts them to the tokens' type, exactly
/// or as every route rounds them.
pub(crate) fn four_bit_weights(product: &Product, path: KernelPath) -> Option<Format> {
    let (a, format) = (&product.a, product.b.scales?.format);
    let suits_tokens = match a.scales {
        Some(scales) => scales.has_fp8_blocks() && format == Format::MXFP4,
        None => {
            [Format::MXFP4, Format::NVFP4].contains(&format)
                || (format.block()[0] == 1 && product.b.rounding_under(a).is_some())
        }
    };
    (path == KernelPath::Hopper && product.k > 0 && suits_tokens).then_some(format)
}

/// The shape of the scales of a stack of this shape.
pub(crate) fn scale_shape(scales: &Scales, [batch, len, k]: [usize; 3]) -> [usize; 3] {
    let [rows, count] = scales.format.scale_shape(len, k);
    [batch, rows, count]
}

/// Whether those scales, and any zero points, lie in aligned words. Blackwell's kernel copies a row's
/// last one whole. Hopper's, for four-bit weights, takes a partial one where another row follows it.
pub(crate) fn has_words(scales: &Scales, shape: [usize; 3], path: KernelPath) -> bool {
    let [.., count] = scale_shape(scales, shape);
    let in_words = |entries: Matrices| {
        let per_word = WORD_BYTES / entries.dtype.size();
        let is_aligned = (entries.address as usize).is_multiple_of(WORD_BYTES)
            && (entries.batch_stride | entries.row_stride).is_multiple_of(per_word);
        let are_whole =
            entries.col_stride == 1 && (scales.is_padded || count.is_multiple_of(per_word));
        let may_end_inside = path == KernelPath::Hopper
            && (entries.col_stride == 1 || count == 1)
            && entries.row_stride > 0;
        entries.dtype == DType::I32 || count == 0 || (is_aligned && (are_whole || may_end_inside))
    };
    in_words(scales.entries) && scales.zero_points.is_none_or(in_words)
}

/// Entries that pass [`has_words`], as those words.
pub(crate) fn as_words(entries: Matrices) -> Matrices {
    let per_word = WORD_BYTES / entries.dtype.size();
    if per_word == 1 {
        return entries;
    }
    let words = Matrices::rows(entries.address, DType::I32, entries.row_stride / per_word);
    Matrices { batch_stride: entries.batch_stride / per_word, ..words }
}
