//! RMSNorm over the last axis, with or without a residual.

mod cpu;
mod gpu;
mod quantized;
mod rows;
pub(crate) mod sample;

use quantized::QuantizedNorm;
use rows::{RowAxes, Rows};

use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{Device, Error, Format, Result, Settings, Stream, Tensor, TensorMut};

/// `x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last axis, in FP32 and rounded once.
///
/// A row's bits depend on neither the other rows nor any layout.
///
/// ```
/// use ferrogemm::{RmsNorm, Stream, Tensor, TensorMut};
///
/// let x = Tensor::from_slice(&[4.0_f32, -4.0], &[1, 2])?;
/// let weight = Tensor::from_slice(&[1.0_f32, 3.0], &[2])?;
/// let mut out = [0.0_f32; 2];
/// RmsNorm::new(x, weight, 0.0).run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[1, 2])?)?;
/// assert_eq!(out, [1.0, -3.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsNorm<'a> {
    x: Tensor<'a>,
    weight: Tensor<'a>,
    eps: f32,
    offset: f32,
}

impl<'a> RmsNorm<'a> {
    /// `x` is `[..., width]` and `weight` is `[width]`, each in BF16, FP16 or FP32.
    pub fn new(x: Tensor<'a>, weight: Tensor<'a>, eps: f32) -> Self {
        Self { x, weight, eps, offset: 0.0 }
    }

    /// Is added to the weight in FP32. Gemma's is 1.
    pub fn offset(self, offset: f32) -> Self {
        Self { offset, ..self }
    }

    /// Fills `out`, which has the shape and type of `x`.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    /// Fills `sum` with `x + residual`, and `out` with the norm of that rounded sum, in one
    /// launch. All have the shape and type of `x`.
    pub fn run_with_residual(
        &self,
        stream: &Stream,
        residual: Tensor<'_>,
        out: TensorMut<'_>,
        sum: TensorMut<'_>,
    ) -> Result<()> {
        self.with_residual(residual).dispatch(stream, [out, sum])
    }

    /// The operation of [`RmsNorm::run_with_residual`].
    #[doc(hidden)]
    pub fn with_residual(self, residual: Tensor<'a>) -> impl Operation<2> + Sync {
        ResidualNorm { norm: self, residual }
    }

    /// Quantizes the rounded result, for [`Linear::of_quantized`](crate::Linear::of_quantized) or
    /// [`Moe`](crate::Moe). The format is [`Format::FP8_TOKEN`] or [`Format::MXFP8`], and `x` and the
    /// outputs are as for [`Quantize`](crate::Quantize).
    pub fn run_quantized(
        &self,
        stream: &Stream,
        format: Format,
        values: TensorMut<'_>,
        scales: TensorMut<'_>,
    ) -> Result<()> {
        self.quantized(format).dispatch(stream, [values, scales])
    }

    /// The same for `x + residual`, which also goes to `sum`.
    pub fn run_quantized_with_residual(
        &self,
        stream: &Stream,
        format: Format,
        residual: Tensor<'_>,
        values: TensorMut<'_>,
        scales: TensorMut<'_>,
        sum: TensorMut<'_>,
    ) -> Result<()> {
        self.quantized_with_residual(format, residual).dispatch(stream, [values, scales, sum])
    }

    /// The operation of [`RmsNorm::run_quantized`].
    #[doc(hidden)]
    pub fn quantized(self, format: Format) -> impl Operation<2> + Sync {
        QuantizedNorm { norm: self, format, residual: () }
    }

    /// The operation of [`RmsNorm::run_quantized_with_residual`].
    #[doc(hidden)]
    pub fn quantized_with_residual(
        self,
        format: Format,
        residual: Tensor<'a>,
    ) -> impl Operation<3> + Sync {
        QuantizedNorm { norm: self, format, residual }
    }

    pub(crate) fn job(
        &self,
        written: Written<'_>,
        added: Option<[&Tensor<'_>; 2]>,
        device: Device,
    ) -> Result<Normalizing> {
        let Self { ref x, ref weight, eps, offset } = *self;
        check::input("x", x, device, check::FLOATS)?;
        let Some(&width) = x.shape().last() else {
            return Err(check::wrong_shape("x", "shape [..., width]", x));
        };
        check::input("weight", weight, device, check::FLOATS)?;
        check::shape("weight", weight, &[width])?;
        if !(eps.is_finite() && eps >= 0.0) {
            return Err(Error::invalid("eps", "a finite number that is not negative", eps));
        }
        if !offset.is_finite() {
            return Err(Error::invalid("offset", "a finite number", offset));
        }
        let residual = added.map(|[residual, _]| residual);
        let check_output = |name, output: &Tensor<'_>| {
            check::output(name, output, device, &[x.dtype()])?;
            check::shape(name, output, x.shape())?;
            // Whoever writes an element has read it, so an output may replace an input.
            let [x, residual] =
                [Some(x), residual].map(|input| input.filter(|it| !it.is_same_view(output)));
            let inputs = [("x", x), ("residual", residual), ("weight", Some(weight))];
            check::disjoint(name, output, &inputs)
        };
        let (out, beside) = match written {
            Written::Floats(out) => (Some(out), [out; 2]),
            Written::Quantized(both) => (None, both),
            Written::Scratch => (None, [x; 2]),
        };
        out.map_or(Ok(()), |out| check_output("out", out))?;
        if let Some([residual, sum]) = added {
            check::input("residual", residual, device, &[x.dtype()])?;
            check::shape("residual", residual, x.shape())?;
            check_output("sum", sum)?;
            check::disjoint("sum", sum, &[("out", out)])?;
        }
        let out = out.unwrap_or(x);
        let [residual, sum] = added.unwrap_or([x, out]);
        let axes = RowAxes::shared_by(&[x, residual, sum, beside[0], beside[1]]);
        Ok(Normalizing {
            axes,
            width,
            eps,
            offset,
            x: axes.rows(x),
            weight: Rows::repeated(weight),
            out: axes.rows(out),
            out_scales: None,
            allows_next_early: matches!(written, Written::Quantized(_)),
            added: added.map(|tensors| tensors.map(|tensor| axes.rows(tensor))),
        })
    }
}

/// Where a norm's result goes. Except for floats, the job learns it from [`Normalizing::writing`].
#[derive(Clone, Copy)]
pub(crate) enum Written<'a> {
    Floats(&'a Tensor<'a>),
    /// Values and scales that have been checked.
    Quantized([&'a Tensor<'a>; 2]),
    Scratch,
}

impl Operation<1> for RmsNorm<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        check::input("x", &self.x, self.x.device(), check::FLOATS)?;
        Ok([Output::new(self.x.dtype(), self.x.shape())])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(Written::Floats(out), None, device)
    }
}

struct ResidualNorm<'a> {
    norm: RmsNorm<'a>,
    residual: Tensor<'a>,
}

impl Operation<2> for ResidualNorm<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        self.norm.outputs().map(|[out]| [out.clone(), out])
    }

    fn validate(&self, [out, sum]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        self.norm.job(Written::Floats(out), Some([&self.residual, sum]), device)
    }
}

/// A validated [`RmsNorm`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Normalizing {
    axes: RowAxes,
    width: usize,
    eps: f32,
    offset: f32,
    x: Rows,
    weight: Rows,
    out: Rows,
    /// With them, the rounded result is quantized. Their type tells the format.
    out_scales: Option<Rows>,
    /// The residual, and where the sum goes.
    added: Option<[Rows; 2]>,
    /// For a few rows it helps in a step of only our kernels, and hinders in an engine's.
    allows_next_early: bool,
}

impl Normalizing {
    /// For an `x` of two or three axes. `out` has its type, or on a GPU has scales if [`Self::can_quantize`].
    pub fn writing(self, out: Matrices, scales: Option<Matrices>) -> Self {
        let rows = |stack| self.axes.rows_of_stack(stack);
        Self { out: rows(out), out_scales: scales.map(rows), ..self }
    }

    pub fn can_quantize(&self, format: Format) -> bool {
        gpu::holds_whole_blocks(self, format.block()[1])
    }
}

impl Job for Normalizing {
    fn is_empty(&self) -> bool {
        self.width == 0 || self.axes.count() == 0
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) };
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::plan(self, settings)?.enqueue(queue) }
    }
}
