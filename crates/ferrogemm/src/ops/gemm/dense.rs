//! Dense and batched products.

use super::arguments::{Addend, check_disjoint_from_operands, usual_output_type};
use super::dispatch::Planned;
use super::job::{GemmJob, Product};
use crate::format::Factor;
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{Device, Operand, Result, Stream, Tensor, TensorMut};

/// `out = alpha * a @ b + c + bias`, summed in FP32 and rounded once.
///
/// `a` is `[M, K]` and `b` is `[K, N]`, both E4M3, both BF16 or both FP16, in any strides. A
/// quantized `b` of any [format](Operand::scaled) goes with an `a` of any other, or a plain one,
/// except that INT4 goes only with a plain one. Weights
/// stored as `[N, K]` go in as `weights.t()`, which is also the fastest layout. With a leading
/// batch axis on `a` and `out`, `b` either has that axis too or is shared by the batch.
///
/// ```
/// use ferrogemm::{Gemm, Stream, Tensor, TensorMut, bf16};
///
/// let a = [1.0, 2.0, 3.0, 4.0].map(bf16::from_f32);
/// let a = Tensor::from_slice(&a, &[2, 2])?;
/// let mut out = [100.0_f32; 4];
/// Gemm::new(a, a.t()).accumulate().run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[2, 2])?)?;
/// assert_eq!(out, [105.0, 111.0, 111.0, 125.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Gemm<'a> {
    a: Operand<'a>,
    b: Operand<'a>,
    addend: Addend<'a>,
    bias: Option<Tensor<'a>>,
    alpha: f32,
}

impl<'a> Gemm<'a> {
    /// The plain product `a @ b`.
    pub fn new(a: impl Into<Operand<'a>>, b: impl Into<Operand<'a>>) -> Self {
        Self { a: a.into(), b: b.into(), addend: Addend::None, bias: None, alpha: 1.0 }
    }

    /// Multiplies the product, but neither `c` nor the bias.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// Adds a BF16, FP16 or FP32 tensor of the output's shape, in place of [`Gemm::accumulate`].
    pub fn c(self, c: Tensor<'a>) -> Self {
        Self { addend: Addend::Tensor(c), ..self }
    }

    /// Adds what the output already holds, in place of [`Gemm::c`].
    pub fn accumulate(self) -> Self {
        Self { addend: Addend::Output, ..self }
    }

    /// Adds a BF16, FP16 or FP32 vector `[N]` to every row.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Computes into `out`, which is `[M, N]` in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    /// The batch, if there is such an axis, and M, N and K.
    fn sizes(&self) -> Result<(Option<usize>, [usize; 3])> {
        let (a, b) = (&self.a.values, &self.b.values);
        let (batch, m, k) = match *a.shape() {
            [m, k] => (None, m, k),
            [batch, m, k] => (Some(batch), m, k),
            _ => return Err(check::wrong_shape("a", "shape [M, K] or [batch, M, K]", a)),
        };
        let k = k.saturating_mul(self.a.values_per_element());
        let stored_k = self.b.stored_depth(k, "a", a)?;
        let n = match (b.shape(), batch) {
            (&[b_k, n], _) if b_k == stored_k => n,
            (&[b_batch, b_k, n], Some(batch)) if (b_batch, b_k) == (batch, stored_k) => n,
            (_, None) => return Err(check::wrong_shape("b", format!("shape [{stored_k}, N]"), b)),
            (_, Some(batch)) => {
                return Err(check::wrong_shape(
                    "b",
                    format!("shape [{batch}, {stored_k}, N] or [{stored_k}, N]"),
                    b,
                ));
            }
        };
        Ok((batch, [m, n, k]))
    }
}

impl Operation<1> for Gemm<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        let (batch, [m, n, _]) = self.sizes()?;
        Ok([Output::new(usual_output_type(&self.a), &[batch.as_slice(), &[m, n]].concat())])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(out, device)
    }
}

impl Planned for Gemm<'_> {
    fn job(&self, out: &Tensor<'_>, device: Device) -> Result<GemmJob> {
        let (batch, [m, n, k]) = self.sizes()?;
        let factors = Factor::pair(&self.a, &self.b, device)?;

        let out_shape = [batch.unwrap_or(1), m, n];
        let out_shape = &out_shape[usize::from(batch.is_none())..];
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, out_shape)?;
        if let Some(bias) = &self.bias {
            check::input("bias", bias, device, check::FLOATS)?;
            check::shape("bias", bias, &[n])?;
        }
        let c = self.addend.validate(out)?;
        check_disjoint_from_operands(out, &self.a, &self.b)?;
        check::disjoint("out", out, &[("bias", self.bias.as_ref())])?;

        let product = Product {
            batch: batch.unwrap_or(1),
            m,
            n,
            k,
            a: factors[0],
            b: factors[1],
            c: c.map(Matrices::of),
            bias: self.bias.as_ref().map(Matrices::of),
            out: Matrices::of(out),
            alpha: self.alpha,
        };
        Ok(product.job())
    }
}
