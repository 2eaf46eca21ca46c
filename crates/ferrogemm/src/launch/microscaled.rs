//! Operands whose E8M0 scales Blackwell's tensor cores apply themselves.

use super::repack::repack;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::ops::gemm::Product;
use crate::ops::matrices::Matrices;
use crate::ops::pack_scales::PER_WORD;
use crate::ops::scales::{MX_BLOCK, Scales};
use crate::plan::gemm::problem::{LINE_BYTES, Microscales};
use crate::plan::path::KernelPath;
use crate::{DType, DeviceSpec, Result, Settings};

/// The problem's input type and each side's scales, if the hardware can take the operands.
pub(super) fn describe(product: &Product, path: KernelPath) -> Option<(DType, [Microscales; 2])> {
    if path != KernelPath::Blackwell {
        return None;
    }
    let sides = [(product.a, product.m), (product.b, product.n)].map(|(factor, len)| {
        let scales = factor.scales.filter(|scales| scales.dtype() == DType::E8M0)?;
        // A single row shares its kernel with two rows.
        let rows = if len == 1 { 1 } else { scales.rows_per_scale as u32 };
        Some(Microscales { element: factor.values.dtype, rows, depth: scales.k_per_scale as u32 })
    });
    let sides = [sides[0]?, sides[1]?];
    let is_fp4 = |side: &Microscales| side.element == DType::U8;
    if sides.iter().all(|side| is_fp4(side) && side.depth == MX_BLOCK as u32) {
        return Some((DType::U8, sides));
    }
    // Otherwise the copy engine pads FP4 to a byte a value, which it does only for whole lines.
    let has_whole_lines = product.k.is_multiple_of(LINE_BYTES as usize);
    (has_whole_lines || !sides.iter().any(is_fp4)).then_some((DType::E4M3, sides))
}

/// Whether this product goes to the tensor cores as it is, and needs no decoding.
pub(crate) fn is_native(product: &Product, device: &DeviceSpec, settings: &Settings) -> bool {
    describe(product, KernelPath::of(device, settings)).is_some()
}

/// Turns the scales of a stack of this shape into aligned words of four, by a copy if need be.
pub(super) fn make_words<'q>(
    queue: &'q Queue,
    settings: Settings,
    scales: &mut Scales,
    [batch, len, k]: [usize; 3],
) -> Result<Option<Scratch<'q>>> {
    let (mut bytes, mut scratch) = (scales.entries, None);
    if bytes.dtype == DType::I32 {
        return Ok(None);
    }
    let shape = [batch, len.div_ceil(scales.rows_per_scale), k.div_ceil(scales.k_per_scale)];
    let is_aligned =
        (bytes.address as usize | bytes.batch_stride | bytes.row_stride).is_multiple_of(PER_WORD);
    if k > 0 && !(is_aligned && (bytes.col_stride == 1 || shape[2] == 1)) {
        let (memory, copy) = repack(queue, settings, bytes, shape)?;
        (bytes, scratch) = (copy, Some(memory));
    }
    scales.entries = Matrices {
        address: bytes.address,
        dtype: DType::I32,
        batch_stride: bytes.batch_stride / PER_WORD,
        row_stride: bytes.row_stride / PER_WORD,
        col_stride: 1,
    };
    Ok(scratch)
}
