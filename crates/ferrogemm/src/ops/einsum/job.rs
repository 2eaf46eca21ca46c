//! A validated einsum, as products and a sum.

use crate::cuda::queue::Queue;
use crate::format::Factor;
use crate::op::Job;
use crate::ops::gemm::Product;
use crate::ops::sum::{Partials, Sum};
use crate::{Result, Settings};

/// Partial sums over a batch are revisited in every round, so they should stay in a GPU's L2.
const PARTIAL_ELEMENTS: usize = 1 << 22;
/// Enough products at a time to fill a GPU, even if each is a single tile.
const MOST_PARTIALS: usize = 256;
/// In batch-invariant mode, where their number must not depend on M.
const INVARIANT_PARTIALS: usize = 8;

pub(super) struct Contraction {
    pub product: Product,
    /// Whether one output matrix takes the sum of the whole batch.
    pub sums_batch: bool,
}

impl Contraction {
    /// A summed batch is dealt, round by round, to a few FP32 partial sums, which are then added up. The
    /// shape alone fixes the order, so results repeat.
    ///
    /// # Safety
    /// As for [`Job::run`].
    unsafe fn steps(&self, queue: Option<&Queue>, settings: Settings) -> Result<()> {
        let product @ &Product { batch, m, n, k, c, out, .. } = &self.product;
        if !self.sums_batch {
            // SAFETY: passed on from the caller.
            return unsafe { product.job().run(queue, settings) };
        }
        let rounds = batch.div_ceil(match settings.batch_invariant {
            true => INVARIANT_PARTIALS,
            false => (PARTIAL_ELEMENTS / (m * n)).clamp(1, MOST_PARTIALS),
        });
        let count = batch.div_ceil(rounds.max(1));
        let partials = Partials::new(queue, [count, m, n])?;
        for first in (0..batch).step_by(count.max(1)) {
            let len = count.min(batch - first);
            let entries = |factor: Factor| factor.entries(first, len);
            let out = partials.matrices.window([0; 3], [len, m, n]);
            let round = Product::plain([len, m, n, k], entries(product.a), entries(product.b), out);
            // SAFETY: the round reads part of the operands, and earlier rounds wrote what it adds to.
            unsafe {
                Product { c: (first > 0).then_some(out), ..round }.job().run(queue, settings)?
            };
        }
        let sum =
            Sum { shape: [1, m, n], terms: partials.matrices, term_stride: m * n, count, c, out };
        // SAFETY: the first round wrote every term.
        unsafe { sum.run(queue, settings) }
    }
}

impl Job for Contraction {
    fn is_empty(&self) -> bool {
        self.product.m == 0 || self.product.n == 0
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
