//! The activation of a gated MLP, as a call of its own.

mod activation;
mod cpu;
mod gpu;
pub(crate) mod sample;

pub use activation::Activation;
pub(crate) use activation::Betas;

use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::ops::quantize::Quantization;
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Format, Quantize, Result, Settings, Stream, Tensor, TensorMut};

/// Turns each gate and its up into one number, in FP32 and rounded once.
///
/// ```
/// use ferrogemm::{Activate, Activation, Stream, Tensor, TensorMut};
///
/// let gate = Tensor::from_slice(&[0.0_f32, 32.0], &[1, 2])?;
/// let up = Tensor::from_slice(&[5.0_f32, 2.0], &[1, 2])?;
/// let mut out = [0.0_f32; 2];
/// Activate::new(gate, up, Activation::SwiGlu).run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[1, 2])?)?;
/// assert_eq!(out, [0.0, 64.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Activate<'a> {
    gate: Tensor<'a>,
    up: Tensor<'a>,
    activation: Activation,
    limit: Option<f32>,
}

impl<'a> Activate<'a> {
    /// Both are `[rows, cols]` or `[batch, rows, cols]` in BF16, FP16 or FP32, in any strides. So they
    /// may be the halves of one product. The activation must have a gate.
    pub fn new(gate: Tensor<'a>, up: Tensor<'a>, activation: Activation) -> Self {
        Self { gate, up, activation, limit: None }
    }

    /// First caps the gate at `limit`, and keeps the up within `-limit..=limit`.
    pub fn clamp(self, limit: f32) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// Fills `out`, which has the shape and type of the inputs.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    /// Quantizes the FP32 results in the same launch, for [`Linear::of_quantized`](crate::Linear::of_quantized).
    /// The format is [`Format::FP8_TOKEN`] or [`Format::MXFP8`], and the outputs are those of [`Quantize`].
    pub fn run_quantized(
        &self,
        stream: &Stream,
        format: Format,
        values: TensorMut<'_>,
        scales: TensorMut<'_>,
    ) -> Result<()> {
        self.quantized(format).dispatch(stream, [values, scales])
    }

    /// The operation of [`Activate::run_quantized`].
    #[doc(hidden)]
    pub fn quantized(self, format: Format) -> impl Operation<2> + Sync {
        QuantizedActivate(self, format)
    }

    pub(crate) fn checked_shape(&self, device: Device) -> Result<[usize; 3]> {
        let Self { gate, up, activation, limit } = self;
        check::input("gate", gate, device, check::FLOATS)?;
        let shape = check::matrix_stack("gate", gate)?;
        check::input("up", up, device, &[gate.dtype()])?;
        check::shape("up", up, gate.shape())?;
        if !activation.is_gated() {
            return Err(Error::unsupported("activation", "one with a gate", "relu2"));
        }
        activation.check(*limit)?;
        Ok(shape)
    }

    pub(crate) fn job(
        &self,
        shape: [usize; 3],
        out: Matrices,
        scales: Option<Matrices>,
    ) -> Activating {
        let Self { ref gate, ref up, activation, limit } = *self;
        Activating {
            shape,
            gate: Matrices::of(gate),
            up: Matrices::of(up),
            activation,
            limit,
            out,
            scales,
        }
    }
}

impl Operation<1> for Activate<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        self.checked_shape(self.gate.device())?;
        Ok([Output::new(self.gate.dtype(), self.gate.shape())])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let shape = self.checked_shape(device)?;
        check::output("out", out, device, &[self.gate.dtype()])?;
        check::shape("out", out, self.gate.shape())?;
        check::disjoint("out", out, &[("gate", Some(&self.gate)), ("up", Some(&self.up))])?;
        Ok(self.job(shape, Matrices::of(out), None))
    }
}

struct QuantizedActivate<'a>(Activate<'a>, Format);

impl Operation<2> for QuantizedActivate<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        self.0.outputs()?;
        Quantize::of_activations(self.0.gate, self.1)?.outputs()
    }

    fn validate(&self, [values, scales]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        let Self(activate @ Activate { gate, up, .. }, format) = self;
        let shape = activate.checked_shape(device)?;
        let quantize = Quantize::of_activations(gate.named("gate"), *format)?;
        let quantization = quantize.job(values, scales, None, device)?;
        check::disjoint("values", values, &[("up", Some(up))])?;
        check::disjoint("scales", scales, &[("up", Some(up))])?;
        Ok(activate.job(shape, quantization.values, Some(quantization.scales)))
    }
}

/// A validated [`Activate`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Activating {
    pub shape: [usize; 3],
    pub gate: Matrices,
    pub up: Matrices,
    pub activation: Activation,
    pub limit: Option<f32>,
    pub out: Matrices,
    /// With them, the results are quantized. Their type tells the format.
    pub scales: Option<Matrices>,
}

impl Job for Activating {
    fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    unsafe fn cpu(&self, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller, and the target has the job's shape.
        let fill = |out| unsafe {
            cpu::run(self, &out);
            Ok(())
        };
        let Some(scales) = self.scales else { return fill(self.out) };
        let quantization = Quantization::of_activations(self.shape, self.gate, self.out, scales);
        // SAFETY: passed on from the caller.
        unsafe { quantization.run_after(None, settings, DType::F32, fill) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::plan(self, settings)?.enqueue(queue) }
    }
}
