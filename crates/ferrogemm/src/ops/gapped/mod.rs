//! A product whose output leaves room in the middle of each attention head.

mod job;
pub(crate) mod sample;

use job::GappedProduct;

use crate::format::Factor;
use crate::op::{Job, Operation, Output};
use crate::ops::gemm::{Product, check_disjoint_from_operands, usual_output_type};
use crate::tensor::{Matrices, check};
use crate::{Device, Error, Operand, Result, Stream, Tensor, TensorMut};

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
        self.dispatch(stream, [out])
    }

    /// M, N and K, and the columns of the output.
    fn sizes(&self) -> Result<[usize; 4]> {
        let [m, stored_k] = check::sizes("a", &self.a.values, "[M, K]")?;
        let [_, n] = check::sizes("b", &self.b.values, "[K, N]")?;
        let k = stored_k.saturating_mul(self.a.values_per_element());
        check::shape("b", &self.b.values, &[self.b.stored_depth(k, "a", &self.a.values)?, n])?;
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
        Ok([m, n, k, (n / (left + right)).saturating_mul(mid).saturating_add(n)])
    }
}

impl Operation<1> for GappedGemm<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        let [m, .., cols] = self.sizes()?;
        Ok([Output::new(usual_output_type(&self.a), &[m, cols])])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let [m, n, k, cols] = self.sizes()?;
        let [a, b] = Factor::pair(&self.a, &self.b, device)?;
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &[m, cols])?;
        check_disjoint_from_operands(out, &self.a, &self.b)?;
        let product = Product::plain([1, m, n, k], a, b, Matrices::of(out));
        Ok(GappedProduct { product, head_splits: self.head_splits })
    }
}
