//! A linear layer: activations are quantized to suit the weight, then multiplied by it.

pub(crate) mod gated;
pub(crate) mod rehearsal;
pub(crate) mod sample;
pub(crate) mod shared;

use std::sync::Arc;

use crate::format::{Accepted, Factor, Role};
use crate::op::rehearsal::LayerCall;
use crate::op::{Job, Operation, Output};
use crate::ops::gemm::{GemmJob, Planned, Product};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Format, Operand, Result, Stream, Tensor, TensorMut};

const FP8: &[DType] = &[DType::E4M3, DType::E5M2];
const X: Role = Role { values: "x", scales: "x's scales", k_is_last: true };
pub(crate) const WEIGHT: Role =
    Role { values: "weight", scales: "weight's scales", k_is_last: true };

/// `out = x @ weight.T + bias`, with `x` quantized on the way. On a GPU that adds at most one
/// launch to those of [`Gemm`](crate::Gemm), and on Hopper none for block FP8 and up to 16 tokens.
///
/// | Weight | What becomes of `x` |
/// |---|---|
/// | Block FP8 | [`Format::FP8_TOKEN`] |
/// | MXFP8, or FP8 with any other scales | [`Format::MXFP8`], under [`ScaleRule::Ceil`](crate::ScaleRule::Ceil) |
/// | MXFP4, NVFP4 or INT4 | Nothing. It is BF16 or FP16 |
/// | BF16 or FP16 | Nothing. It has the same type |
///
/// ```
/// use ferrogemm::{E4M3, Linear, Operand, Stream, Tensor, TensorMut};
///
/// let (values, scale) = ([1.0, 2.0, 3.0, 4.0].map(E4M3::from_f32), [0.5_f32]);
/// let weight = Operand::scaled(Tensor::from_slice(&values, &[2, 2])?, Tensor::from_slice(&scale, &[])?);
/// let mut out = [0.0_f32; 2];
/// Linear::new(Tensor::from_slice(&[448.0_f32, 16.0], &[1, 2])?, weight)
///     .run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[1, 2])?)?;
/// assert_eq!(out, [240.0, 704.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Linear<'a> {
    x: Operand<'a>,
    weight: Operand<'a>,
    bias: Option<Tensor<'a>>,
    activation_format: Option<Format>,
}

impl<'a> Linear<'a> {
    /// `x` is `[M, K]` in BF16, FP16 or FP32, and `weight` is `[N, K]`, both in any strides.
    pub fn new(x: Tensor<'a>, weight: impl Into<Operand<'a>>) -> Self {
        Self::of_quantized(x.into(), weight)
    }

    /// For an `x` that is FP8 already, such as the result of [`RmsNorm`](crate::RmsNorm) or
    /// [`Activate`](crate::Activate). The weight must be FP8 or FP4.
    pub fn of_quantized(x: Operand<'a>, weight: impl Into<Operand<'a>>) -> Self {
        Self { x, weight: weight.into(), bias: None, activation_format: None }
    }

    /// Adds a BF16, FP16 or FP32 vector `[N]` to every row.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Quantizes `x` to [`Format::FP8_TOKEN`] or [`Format::MXFP8`] in place of what the table says, as
    /// for W4A8. The weight must be quantized.
    pub fn activation_format(self, format: Format) -> Self {
        Self { activation_format: Some(format), ..self }
    }

    /// Computes into `out`, which is `[M, N]` in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    /// What an `x` of floats is quantized to.
    fn input_format(&self, weight: &Factor, device: Device) -> Result<Option<Format>> {
        let x = &self.x.values;
        self.x.check_stated_types(X)?;
        if let Some(format) = self.activation_format {
            if ![Format::FP8_TOKEN, Format::MXFP8].contains(&format) {
                return Err(Error::unsupported("activation_format", "token or mxfp8", format));
            }
            if weight.values.dtype == DType::I4x2 {
                return Err(Error::unsupported(
                    "weight",
                    "FP8 or FP4 under quantized activations",
                    "INT4",
                ));
            }
            if weight.scales.is_none() {
                let expected = "none for a weight that is not quantized";
                return Err(Error::invalid("activation_format", expected, format));
            }
        }
        let (format, x_types): (_, &[DType]) = match weight.values.dtype {
            _ if self.activation_format.is_some() => (self.activation_format, check::FLOATS),
            DType::E2M1x2 | DType::I4x2 => (None, &[DType::BF16, DType::F16]),
            dtype if weight.scales.is_none() => (None, &[dtype]),
            _ if weight.is_plain_or_block_fp8() => (Some(Format::FP8_TOKEN), check::FLOATS),
            _ => (Some(Format::MXFP8), check::FLOATS),
        };
        check::same_floats("x", x, weight.values.dtype)?;
        check::input("x", x, device, x_types)?;
        Ok(format)
    }

    fn quantized_input(&self, weight: &Factor, device: Device) -> Result<Factor> {
        let x = Factor::new(&self.x, X, device, Accepted::All)?;
        if let Some(format) = self.activation_format {
            return Err(Error::invalid("activation_format", "none for a quantized x", format));
        }
        x.check_meets(weight).map_err(|_| {
            let found = format!("type {}", weight.values.dtype);
            Error::unsupported("weight", "FP8 or FP4 under quantized activations", found)
        })?;
        Ok(x)
    }
}

impl Operation<1> for Linear<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        let [m, _] = check::sizes("x", &self.x.values, "[M, K]")?;
        let [n, _] = check::sizes("weight", &self.weight.values, "[N, K]")?;
        let dtype = if self.x.scales.is_some() { DType::BF16 } else { self.x.values.dtype() };
        Ok([Output::new(dtype, &[m, n])])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(out, device)
    }

    fn as_layer(&self, [out]: [&Tensor<'_>; 1]) -> Option<Arc<dyn LayerCall>> {
        Some(Arc::new(rehearsal::LinearCall::new(self, out.dtype())))
    }
}

impl Planned for Linear<'_> {
    fn job(&self, out: &Tensor<'_>, device: Device) -> Result<GemmJob> {
        let (x, values) = (&self.x.values, &self.weight.values);
        let x_types = if self.x.scales.is_some() { FP8 } else { check::FLOATS };
        check::input("x", x, device, x_types)?;
        let [m, k] = check::sizes("x", x, "[M, K]")?;
        let [n, stored_k] = check::sizes("weight", values, "[N, K]")?;
        let weight = Factor::new(&self.weight, WEIGHT, device, Accepted::All)?;
        let features = stored_k * self.weight.values_per_element();
        if k != features {
            return Err(Error::invalid("x", format!("{features} features, as the weight has"), k));
        }
        let (factor, quantizes_a) = match self.x.scales {
            Some(_) => (self.quantized_input(&weight, device)?, None),
            None => (Factor::plain(Matrices::of(x)), self.input_format(&weight, device)?),
        };
        if let Some(bias) = &self.bias {
            check::input("bias", bias, device, check::FLOATS)?;
            check::shape("bias", bias, &[n])?;
        }
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &[m, n])?;
        check::disjoint("out", out, &[("bias", self.bias.as_ref())])?;
        self.x.check_disjoint(X, out)?;
        self.weight.check_disjoint(WEIGHT, out)?;
        let layer = Product::plain([1, m, n, k], factor, weight, Matrices::of(out));
        let layer = Product { bias: self.bias.as_ref().map(Matrices::of), ..layer };
        Ok(GemmJob { quantizes_a, ..layer.job() })
    }
}
