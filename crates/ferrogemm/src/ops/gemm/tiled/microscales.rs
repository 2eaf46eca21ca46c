//! Operands whose E8M0 scales a tiled kernel takes as they are: both for Blackwell's tensor cores,
//! or the weights for Hopper's W4A8 mainloop.

use crate::device::KernelPath;
use crate::format::{MX_BLOCK, PER_WORD, Scales};
use crate::kernel::LINE_BYTES;
use crate::ops::gemm::job::Product;
use crate::tensor::Matrices;
use crate::{DType, Format};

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

/// The weights' scales, if they are MXFP4 under block FP8 and the path converts them to E4M3.
pub(crate) fn of_fp4_weights(product: &Product, path: KernelPath) -> Option<Microscales> {
    let takes = path == KernelPath::Hopper
        && product.k > 0
        && product.a.scales.is_some_and(|scales| scales.has_fp8_blocks())
        && product.b.scales.is_some_and(|scales| scales.format == Format::MXFP4);
    takes.then_some(Microscales { element: DType::E2M1x2, rows: 1, depth: MX_BLOCK as u32 })
}

/// The shape of the scales of a stack of this shape.
pub(crate) fn scale_shape(scales: &Scales, [batch, len, k]: [usize; 3]) -> [usize; 3] {
    let [rows, count] = scales.format.scale_shape(len, k);
    [batch, rows, count]
}

/// Whether those scales lie in aligned words of four. The last must be whole too, since it is copied
/// as one.
pub(crate) fn has_words(scales: &Scales, shape: [usize; 3]) -> bool {
    let (bytes, [.., count]) = (scales.entries, scale_shape(scales, shape));
    let is_aligned =
        (bytes.address as usize | bytes.batch_stride | bytes.row_stride).is_multiple_of(PER_WORD);
    let are_whole = bytes.col_stride == 1 && (scales.is_padded || count.is_multiple_of(PER_WORD));
    bytes.dtype == DType::I32 || count == 0 || (is_aligned && are_whole)
}

/// Entries that pass [`has_words`], as those words.
pub(crate) fn as_words(entries: Matrices) -> Matrices {
    if entries.dtype == DType::I32 {
        return entries;
    }
    let words = Matrices::rows(entries.address, DType::I32, entries.row_stride / PER_WORD);
    Matrices { batch_stride: entries.batch_stride / PER_WORD, ..words }
}
