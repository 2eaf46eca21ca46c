//! K-grouped products on the host: one dense product for each group.

use super::dense;
use crate::cpu::element::read_count;
use crate::cpu::{lines, zeros};
use crate::format::{Factor, Scales};
use crate::ops::gemm::job::{KForm, Product, Split};
use crate::tensor::Matrices;
use crate::{DType, Result, Settings};

/// One group's part of K. `gemm/schedule/k_spans.cuh` follows the same rules.
struct Span {
    start: usize,
    len: usize,
    /// With the padding after it.
    room: usize,
    first_block: usize,
}

impl Span {
    fn of(&self, factor: Factor, rows: usize, is_packed: bool) -> Factor {
        let whole = factor.values;
        let (skipped, row_stride) = match is_packed {
            true => (self.start * rows, self.room * whole.col_stride),
            false => (self.start, whole.row_stride),
        };
        let values = Matrices { address: whole.address_of(0, 0, skipped), row_stride, ..whole };
        let scales = factor.scales.map(|scales| {
            let address = scales.entries.address_of(0, 0, self.first_block / scales.per_entry());
            Scales { entries: Matrices { address, ..scales.entries }, ..scales }
        });
        Factor { values, scales }
    }
}

/// Points FP32 scales at a copy in which all others are NaN, as a GPU reads them.
///
/// # Safety
/// They must describe host memory for so many values.
unsafe fn keep_powers_of_two(scales: &mut Scales, [rows, k]: [usize; 2]) -> Result<Vec<f32>> {
    const FRACTION: u32 = 0x007f_ffff;
    let (down, across) = (rows.div_ceil(scales.rows_per_scale()), k.div_ceil(scales.k_per_scale()));
    let mut copy = zeros(down * across)?;
    for (index, kept) in copy.iter_mut().enumerate() {
        // SAFETY: passed on from the caller.
        let scale =
            unsafe { lines::read_one(&scales.entries, [0, index / across, index % across]) };
        *kept = if scale.is_normal() && scale.to_bits() & FRACTION != 0 { f32::NAN } else { scale };
    }
    let address = copy.as_ptr() as u64;
    scales.entries = Matrices { address, row_stride: across, col_stride: 1, ..scales.entries };
    Ok(copy)
}

/// # Safety
/// Both must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run(product: &Product, split: &Split, settings: Settings) -> Result<()> {
    // SAFETY: validation checked the number of entries that each form reads.
    let entry = |index| unsafe { read_count(&split.entries, [0, index]) };
    let aligned = |index: usize| index.next_multiple_of(split.alignment).min(product.k);
    let has_start = split.form == KForm::Offsets;
    let mut reached = if has_start { entry(0).min(product.k) } else { 0 };
    let mut first_block = 0;
    for group in 0..product.batch {
        let start = aligned(reached);
        let end = entry(group + usize::from(has_start));
        let end = if split.form == KForm::Sizes { start + end } else { end };
        reached = end.clamp(reached, product.k);
        let scaled = (split.scale_blocks - first_block) * split.blocks.k;
        let len = reached.saturating_sub(start).min(scaled);
        let span = Span { start, len, room: aligned(reached) - start, first_block };
        first_block += len.div_ceil(split.blocks.k).next_multiple_of(split.blocks.per_entry);

        let matrix = |stack: Matrices| Matrices { address: stack.address_of(group, 0, 0), ..stack };
        let mut part = Product {
            batch: 1,
            k: span.len,
            a: span.of(product.a, product.m, split.is_packed[0]),
            b: span.of(product.b, product.n, split.is_packed[1]),
            c: product.c.map(matrix),
            out: matrix(product.out),
            ..*product
        };
        let mut copies = Vec::new();
        for (factor, rows) in [(&mut part.a, product.m), (&mut part.b, product.n)] {
            let scales = factor.scales.as_mut().filter(|scales| scales.dtype() == DType::F32);
            if let Some(scales) = scales.filter(|_| product.is_mixed()) {
                // SAFETY: the span lies within the scales, and the copy outlives the product.
                copies.push(unsafe { keep_powers_of_two(scales, [rows, span.len])? });
            }
        }
        // SAFETY: passed on from the caller; the span lies within the operands and their scales.
        unsafe { dense::run(&part, settings)? };
    }
    Ok(())
}
