//! Products on the host: each thread converts panels of the operands to FP32 and multiplies them.

use std::cell::Cell;
use std::ops::Range;

use crate::cpu::factor::{self, multiply_by};
use crate::cpu::matmul::add_product;
use crate::cpu::{lines, threads, zeros};
use crate::format::{Factor, SCALE_BLOCK, Scales};
use crate::ops::gemm::job::Product;
use crate::{Result, Settings};

/// Rows and columns of a tile. Like the depth of a panel it is fixed, so that the order of the sums
/// does not depend on the number of threads.
const TILE: usize = 256;
const PANEL_DEPTH: usize = 2 * SCALE_BLOCK;
/// Multiply-adds that take about as long as converting one element.
const PRODUCTS_PER_CONVERSION: usize = 32;

/// Computes the product. On an error the output is untouched.
///
/// # Safety
/// `product` must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run(product: &Product, settings: Settings) -> Result<()> {
    if product.is_empty() {
        return Ok(());
    }
    let &Product { batch, m, n, k, .. } = product;
    let work_per_k = m + n + m * n / PRODUCTS_PER_CONVERSION;
    let threads = threads::worthwhile(work_per_k.saturating_mul(k + 1).saturating_mul(batch));

    let counts = [batch, m.div_ceil(TILE), n.div_ceil(TILE)];
    let tile = [if settings.batch_invariant { TILE } else { m.min(TILE) }, n.min(TILE)];
    let threads = threads.min(counts.iter().product());
    let mut workspaces = SPARE_WORKSPACES.try_with(Cell::take).unwrap_or_default();
    workspaces.resize_with(threads.max(workspaces.len()), Workspace::default);
    let used = &mut workspaces[..threads];
    used.iter_mut().try_for_each(|workspace| workspace.reserve(tile, k.min(PANEL_DEPTH)))?;
    threads::for_each(counts, used, |workspace, [batch, row, col]| {
        let (rows, cols) = (lines::piece(row, TILE, m), lines::piece(col, TILE, n));
        // SAFETY: the tile lies within the product, and no other task has it.
        unsafe {
            workspace.multiply(product, batch, &rows, &cols, settings.batch_invariant);
            workspace.store(product, batch, &rows, &cols);
        }
    });
    let _ = SPARE_WORKSPACES.try_with(|spare| spare.set(workspaces));
    Ok(())
}

thread_local! {
    /// On many cores, touching new memory takes longer than a product of 1024^3.
    static SPARE_WORKSPACES: Cell<Vec<Workspace>> = const { Cell::new(Vec::new()) };
}

/// One thread's memory: 768 KiB at most.
#[derive(Default)]
struct Workspace {
    a: Vec<f32>,
    b: Vec<f32>,
    /// One tile, row-major.
    sums: Vec<f32>,
}

impl Workspace {
    fn reserve(&mut self, [rows, cols]: [usize; 2], depth: usize) -> Result<()> {
        let needs = [
            (&mut self.a, rows * depth),
            (&mut self.b, cols * depth),
            (&mut self.sums, rows * cols),
        ];
        for (values, len) in needs.into_iter().filter(|(values, len)| values.len() < *len) {
            *values = zeros(len)?;
        }
        Ok(())
    }

    /// Sets the sums, which stay zero if K is. Sizes and strides choose the order of a panel's sums,
    /// so `is_invariant` gives every panel of `a` the same ones, with spare rows where M ends.
    unsafe fn multiply(
        &mut self,
        product: &Product,
        batch: usize,
        rows: &Range<usize>,
        cols: &Range<usize>,
        is_invariant: bool,
    ) {
        let height = if is_invariant { TILE } else { rows.len() };
        self.sums[..height * cols.len()].fill(0.0);
        for depth in lines::pieces(0..product.k, PANEL_DEPTH) {
            // SAFETY: the ranges lie within the operands.
            let [a_strides, b_strides] = unsafe {
                [
                    fill_panel(&product.a, batch, rows, &depth, is_invariant, &mut self.a),
                    fill_panel(&product.b, batch, cols, &depth, false, &mut self.b),
                ]
            };
            if let Some(dtype) = product.b.rounding_under(&product.a) {
                let weights = &mut self.b[..cols.len() * depth.len()];
                weights.iter_mut().for_each(|weight| *weight = factor::rounded(*weight, dtype));
            }
            let sizes = [height, cols.len(), depth.len()];
            add_product(
                sizes,
                (&self.a, a_strides),
                (&self.b, b_strides),
                &mut self.sums,
                cols.len(),
            );
        }
    }

    unsafe fn store(
        &mut self,
        product: &Product,
        batch: usize,
        rows: &Range<usize>,
        cols: &Range<usize>,
    ) {
        let addend = &mut [0.0; TILE][..cols.len()];
        for (row, sums) in rows.clone().zip(self.sums.chunks_exact_mut(cols.len())) {
            let start = [batch, row, cols.start];
            if product.alpha != 1.0 {
                multiply_by(sums, product.alpha);
            }
            for source in [&product.bias, &product.c].into_iter().flatten() {
                // SAFETY: both have, or broadcast to, the output's shape.
                unsafe { lines::read(source, start, addend) };
                sums.iter_mut().zip(&*addend).for_each(|(sum, addend)| *sum += addend);
            }
            // SAFETY: the tile is this task's alone.
            unsafe { lines::write(&product.out, start, sums) };
        }
    }
}

/// Fills `panel` with scaled values in the order that they have in memory, or else `by_rows`, and
/// returns its strides along rows and along K. `depth` starts at a scale block.
unsafe fn fill_panel(
    factor: &Factor,
    batch: usize,
    rows: &Range<usize>,
    depth: &Range<usize>,
    by_rows: bool,
    panel: &mut [f32],
) -> [usize; 2] {
    let values = &factor.values;
    let scale = |scales: &Scales, row: usize, k: usize| {
        let entry = [batch, row / scales.rows_per_scale(), k / SCALE_BLOCK];
        // SAFETY: every value has a scale.
        unsafe { lines::read_one(&scales.entries, entry) }
    };
    let lies_by_rows = values.row_stride == 0 || values.col_stride <= values.row_stride;
    if by_rows || lies_by_rows || !factor.is_plain_or_block_fp8() {
        for (row, line) in rows.clone().zip(panel.chunks_exact_mut(depth.len())) {
            // SAFETY: the caller's ranges lie within the operand.
            unsafe { factor::read(factor, [batch, row, depth.start], line) };
        }
        return [depth.len(), 1];
    }
    let row_scales = &mut [0.0; TILE][..rows.len()];
    for (k, line) in depth.clone().zip(panel.chunks_exact_mut(rows.len())) {
        // SAFETY: the caller's ranges lie within the operand.
        unsafe { lines::read(&values.transposed(), [batch, k, rows.start], line) };
        let Some(scales) = &factor.scales else { continue };
        if k.is_multiple_of(SCALE_BLOCK) {
            rows.clone().zip(&mut *row_scales).for_each(|(row, to)| *to = scale(scales, row, k));
        }
        line.iter_mut().zip(&*row_scales).for_each(|(value, scale)| *value *= scale);
    }
    [1, rows.len()]
}
