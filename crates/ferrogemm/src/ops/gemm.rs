//! Dense and batched products.

use super::check;
use super::matrices::Matrices;
use super::operand::{Factor, Operand};
use crate::plan::gemm::GemmPlan;
use crate::plan::gemm::problem::Resources;
use crate::{Device, DeviceSpec, Error, Result, Settings, Stream, Tensor, TensorMut, launch};

/// `out = alpha * a @ b + c + bias`, summed in FP32 and rounded once.
///
/// `a` is `[M, K]` and `b` is `[K, N]`, both E4M3, both BF16 or both FP16, in any strides. A
/// quantized `b` of any [format](Operand::scaled) goes with an `a` of any other, or a plain one. Weights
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

#[derive(Clone, Copy, Debug)]
pub(super) enum Addend<'a> {
    None,
    Output,
    Tensor(Tensor<'a>),
}

impl<'a> Addend<'a> {
    /// The tensor to add, which is either `out` or disjoint from it.
    pub(super) fn validate<'s>(&'s self, out: &'s Tensor<'a>) -> Result<Option<&'s Tensor<'a>>> {
        match self {
            Self::None => Ok(None),
            Self::Output => Ok(Some(out)),
            Self::Tensor(c) => {
                check::input("c", c, out.device(), check::FLOATS)?;
                check::shape("c", c, out.shape())?;
                check::disjoint("out", out, &[("c", Some(c).filter(|c| !c.is_same_view(out)))])?;
                Ok(Some(c))
            }
        }
    }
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
        let product = self.validate(&out.as_tensor(), stream.device())?;
        // SAFETY: the product describes views that are borrowed for this call.
        unsafe { product.run(stream) }
    }

    /// What [`Gemm::run`] would launch on such a device. No memory is touched.
    #[doc(hidden)]
    pub fn plan(
        &self,
        device: &DeviceSpec,
        settings: Settings,
        out: &Tensor<'_>,
    ) -> Result<GemmPlan> {
        let product = self.validate(out, out.device())?;
        if product.is_empty() {
            return Err(Error::invalid("out", "at least one element to plan for", "none"));
        }
        let resources = Resources::new(device, &settings)?;
        GemmPlan::choose(
            &launch::gemm::problem(&product, resources.path),
            &resources,
            settings.tiling,
        )
    }

    /// Every plan that [`Gemm::plan`] chooses among.
    #[doc(hidden)]
    pub fn candidates(
        &self,
        device: &DeviceSpec,
        settings: Settings,
        out: &Tensor<'_>,
    ) -> Result<Vec<GemmPlan>> {
        let product = self.validate(out, out.device())?;
        let resources = Resources::new(device, &settings)?;
        Ok(GemmPlan::candidates(&launch::gemm::problem(&product, resources.path), &resources)
            .collect())
    }

    fn validate(&self, out: &Tensor<'_>, device: Device) -> Result<Product> {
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
        let [a_factor, b_factor] = Factor::pair(&self.a, &self.b, device)?;

        let out_shape = [batch.unwrap_or(1), m, n];
        let out_shape = &out_shape[usize::from(batch.is_none())..];
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, out_shape)?;
        if let Some(bias) = &self.bias {
            check::input("bias", bias, device, check::FLOATS)?;
            check::shape("bias", bias, &[n])?;
        }
        let c = self.addend.validate(out)?;
        check::disjoint_from_operands(out, &self.a, &self.b)?;
        check::disjoint("out", out, &[("bias", self.bias.as_ref())])?;

        Ok(Product {
            batch: batch.unwrap_or(1),
            m,
            n,
            k,
            a: a_factor,
            b: b_factor,
            c: c.map(Matrices::of),
            bias: self.bias.as_ref().map(Matrices::of),
            out: Matrices::of(out),
            alpha: self.alpha,
        })
    }
}

/// A validated product: `out[i, m, n] = alpha * sum_k a[i, m, k] b[i, n, k] + bias + c`, added in
/// that order. `c` is either the same as `out` or disjoint from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Factor,
    pub b: Factor,
    pub c: Option<Matrices>,
    pub bias: Option<Matrices>,
    pub out: Matrices,
    pub alpha: f32,
}

impl Product {
    /// `out = a @ b` and no more.
    pub fn plain([batch, m, n, k]: [usize; 4], a: Factor, b: Factor, out: Matrices) -> Self {
        Self { batch, m, n, k, a, b, c: None, bias: None, out, alpha: 1.0 }
    }

    /// # Safety
    /// The product must describe memory of the stream's device that outlasts the work, with an
    /// output that nothing else uses.
    pub unsafe fn run(&self, stream: &Stream) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        match stream.queue() {
            Some(queue) if self.needs_decoding(queue.gpu.spec(), &stream.settings()) => {
                launch::mixed::run(queue, stream.settings(), self, None)
            }
            Some(queue) => launch::gemm::gemm(queue, stream.settings(), self),
            // SAFETY: passed on from the caller.
            None => unsafe { crate::cpu::gemm::run(self, stream.settings()) },
        }
    }

    /// Whether the operands are [mixed](Product::is_mixed) in a way that this device cannot scale.
    pub fn needs_decoding(&self, device: &DeviceSpec, settings: &Settings) -> bool {
        self.is_mixed() && !launch::microscaled::is_native(self, device, settings)
    }

    /// Whether the tensor cores cannot take the operands as they are.
    pub fn is_mixed(&self) -> bool {
        self.a.values.dtype != self.b.values.dtype
            || !(self.a.is_plain_or_block_fp8() && self.b.is_plain_or_block_fp8())
    }

    pub fn is_empty(&self) -> bool {
        self.batch == 0 || self.m == 0 || self.n == 0
    }

    /// The same work, seen as the product of `b` and `a`.
    pub fn transposed(self) -> Self {
        Self {
            m: self.n,
            n: self.m,
            a: self.b,
            b: self.a,
            c: self.c.map(Matrices::transposed),
            bias: self.bias.map(Matrices::transposed),
            out: self.out.transposed(),
            ..self
        }
    }
}
