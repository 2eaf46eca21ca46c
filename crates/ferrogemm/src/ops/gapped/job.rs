//! A validated gapped product, as one batched product for each side of the heads.

use crate::cuda::queue::Queue;
use crate::format::Factor;
use crate::op::Job;
use crate::ops::gemm::Product;
use crate::ops::sum::{Partials, Sum};
use crate::tensor::Matrices;
use crate::{Result, Settings};

#[derive(Clone, Copy)]
pub(super) struct GappedProduct {
    /// Its output still includes the gaps.
    pub product: Product,
    pub head_splits: [usize; 3],
}

impl GappedProduct {
    /// # Safety
    /// As for [`Job::run`].
    unsafe fn steps(&self, queue: Option<&Queue>, settings: Settings) -> Result<()> {
        let Self { product, head_splits: [left, mid, right] } = *self;
        let Product { m, n, k, a, b, out, .. } = product;
        if mid == 0 {
            // SAFETY: the product describes borrowed views, and the output has no gaps.
            return unsafe { product.job().run(queue, settings) };
        }

        // A block of scales that straddles two sides cannot serve either as a batch entry.
        let splits_blocks = b.scales.is_some_and(|scales| {
            let is_whole = |width: usize| width.is_multiple_of(scales.rows_per_scale());
            scales.entries.row_stride != 0 && !(is_whole(left) && is_whole(right))
        });
        let gapless = splits_blocks.then(|| Partials::new(queue, [1, m, n])).transpose()?;
        if let Some(gapless) = &gapless {
            // SAFETY: the operands are borrowed views, and the partials have the product's shape.
            unsafe { Product { out: gapless.matrices, ..product }.job().run(queue, settings)? };
        }

        let heads = n / (left + right);
        for (first, out_first, width) in [(0, 0, left), (left, left + mid, right)] {
            let side = Side { heads, first, width, period: left + right };
            let out = Side { first: out_first, period: left + mid + right, ..side }.cols_of(out);
            // SAFETY: each side lies within the validated views, or within the partials.
            unsafe {
                if let Some(gapless) = &gapless {
                    let (shape, terms) = ([heads, m, width], side.cols_of(gapless.matrices));
                    Sum { shape, terms, term_stride: 0, count: 1, c: None, out }
                        .run(queue, settings)?;
                } else {
                    Product::plain([heads, m, width, k], a, side.of_factor(b), out)
                        .job()
                        .run(queue, settings)?;
                }
            }
        }
        Ok(())
    }
}

impl Job for GappedProduct {
    fn is_empty(&self) -> bool {
        self.product.is_empty()
    }

    unsafe fn cpu(&self, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.steps(None, settings) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.steps(Some(queue), settings) }
    }
}

/// The left or the right part of every head, as a batch with one entry for each head.
#[derive(Clone, Copy)]
struct Side {
    heads: usize,
    first: usize,
    width: usize,
    period: usize,
}

impl Side {
    fn rows_of(self, matrix: Matrices) -> Matrices {
        Matrices { batch_stride: self.period * matrix.row_stride, ..matrix }
            .window([0, self.first, 0], [self.heads, self.width, usize::MAX])
    }

    fn cols_of(self, matrix: Matrices) -> Matrices {
        self.rows_of(matrix.transposed()).transposed()
    }

    fn of_factor(self, factor: Factor) -> Factor {
        let scales = factor.scales.map(|scales| {
            let [first, width, period] =
                [self.first, self.width, self.period].map(|n| n.div_ceil(scales.rows_per_scale()));
            scales.of_blocks(|entries| Self { first, width, period, ..self }.rows_of(entries))
        });
        Factor { values: self.rows_of(factor.values), scales }
    }
}
