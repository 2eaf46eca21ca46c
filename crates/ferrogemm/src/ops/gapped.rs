//! A product whose output leaves room in the middle of each attention head.

use super::check;
use super::gemm::Product;
use super::matrices::Matrices;
use super::operand::{Factor, Operand, Scales};
use super::sum::{Partials, Sum};
use crate::{Device, Error, Result, Stream, Tensor, TensorMut};

/// `a @ b`, written with a gap of untouched columns inside each head.
///
/// `a` is `[M, K]` and `b` is `[K, heads * (left + right)]`, as for [`Gemm`](crate::Gemm). The
/// output is `[M, heads * (left + mid + right)]`. Latent attention keeps its rotary part there.
///
/// ```
/// use ferrogemm::{GappedGemm, Stream, Tensor, TensorMut, bf16};
///
/// let (a, b) = ([bf16::from_f32(10.0)], [1.0, 2.0, 3.0, 4.0].map(bf16::from_f32));
/// let (a, b) = (Tensor::from_slice(&a, &[1, 1])?, Tensor::from_slice(&b, &[1, 4])?);
/// let mut out = [-1.0_f32; 6];
/// GappedGemm::new(a, b, [1, 1, 1]).run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[1, 6])?)?;
/// assert_eq!(out, [10.0, -1.0, 20.0, 30.0, -1.0, 40.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GappedGemm<'a> {
    a: Operand<'a>,
    b: Operand<'a>,
    head_splits: [usize; 3],
}

impl<'a> GappedGemm<'a> {
    /// `head_splits` is `[left, mid, right]`, in columns.
    pub fn new(
        a: impl Into<Operand<'a>>,
        b: impl Into<Operand<'a>>,
        head_splits: [usize; 3],
    ) -> Self {
        Self { a: a.into(), b: b.into(), head_splits }
    }

    /// Computes into `out`, in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        let product = self.validate(&out.as_tensor(), stream.device())?;
        let ([left, mid, right], Product { m, n, k, a, b, out, .. }) = (self.head_splits, product);
        if mid == 0 || product.is_empty() {
            // SAFETY: the product describes borrowed views, and the output has no gaps.
            return unsafe { product.run(stream) };
        }

        // A block of scales that straddles two sides cannot serve either as a batch entry.
        let splits_blocks = b.scales.is_some_and(|scales| {
            let is_whole = |width: usize| width.is_multiple_of(scales.rows_per_scale);
            scales.entries.row_stride != 0 && !(is_whole(left) && is_whole(right))
        });
        let gapless = splits_blocks.then(|| Partials::new(stream, [1, m, n])).transpose()?;
        if let Some(gapless) = &gapless {
            // SAFETY: the operands are borrowed views, and the partials have the product's shape.
            unsafe { Product { out: gapless.matrices, ..product }.run(stream)? };
        }

        let heads = n / (left + right);
        for (first, out_first, width) in [(0, 0, left), (left, left + mid, right)] {
            let side = Side { heads, first, width, period: left + right };
            let out = Side { first: out_first, period: left + mid + right, ..side }.cols_of(out);
            // SAFETY: each side lies within the validated views, or within the partials.
            unsafe {
                if let Some(gapless) = &gapless {
                    let (shape, terms) = ([heads, m, width], side.cols_of(gapless.matrices));
                    Sum { shape, terms, term_stride: 0, count: 1, c: None, out }.run(stream)?;
                } else {
                    Product::plain([heads, m, width, k], a, side.of_factor(b), out).run(stream)?;
                }
            }
        }
        Ok(())
    }

    /// The product, with an output that still includes the gaps.
    fn validate(&self, out: &Tensor<'_>, device: Device) -> Result<Product> {
        let [m, stored_k] = check::sizes("a", &self.a.values, "[M, K]")?;
        let [_, n] = check::sizes("b", &self.b.values, "[K, N]")?;
        let k = stored_k.saturating_mul(self.a.values_per_element());
        check::shape("b", &self.b.values, &[self.b.stored_depth(k, "a", &self.a.values)?, n])?;
        let [a, b] = Factor::pair(&self.a, &self.b, device)?;
        let [left, mid, right] = self.head_splits;
        let is_too_wide = self.head_splits.iter().any(|&width| width > check::MAX_AXIS);
        if is_too_wide || n.checked_rem(left + right) != Some(0) {
            let expected = format!("(left, mid, right) where left + right divides N = {n}");
            return Err(Error::invalid(
                "head_splits",
                expected,
                format!("{:?}", (left, mid, right)),
            ));
        }
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &[m, n + n / (left + right) * mid])?;
        check::disjoint_from_operands(out, &self.a, &self.b)?;
        Ok(Product::plain([1, m, n, k], a, b, Matrices::of(out)))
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
                [self.first, self.width, self.period].map(|n| n.div_ceil(scales.rows_per_scale));
            let entries = Self { first, width, period, ..self }.rows_of(scales.entries);
            Scales { entries, ..scales }
        });
        Factor { values: self.rows_of(factor.values), scales }
    }
}
