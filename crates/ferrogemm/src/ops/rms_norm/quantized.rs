//! RMSNorm whose result is quantized for the product that follows.

use super::{Normalizing, RmsNorm, Written};
use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::ops::quantize::Quantization;
use crate::tensor::check;
use crate::{Device, Format, Quantize, Result, Settings, Tensor};

/// `Residual` is a tensor, or `()` for none.
pub(super) struct QuantizedNorm<'a, Residual> {
    pub norm: RmsNorm<'a>,
    pub format: Format,
    pub residual: Residual,
}

impl<'a, Residual> QuantizedNorm<'a, Residual> {
    fn quantize(&self) -> Result<Quantize<'a>> {
        check::input("x", &self.norm.x, self.norm.x.device(), check::FLOATS)?;
        Quantize::of_activations(self.norm.x, self.format)
    }

    fn job(
        &self,
        [values, scales]: [&Tensor<'_>; 2],
        added: Option<[&Tensor<'_>; 2]>,
        device: Device,
    ) -> Result<QuantizingNorm> {
        let quantization = self.quantize()?.job(values, scales, None, device)?;
        let [residual, sum] = added.map_or([None; 2], |both| both.map(Some));
        let others = [("weight", Some(&self.norm.weight)), ("residual", residual), ("sum", sum)];
        check::disjoint("values", values, &others)?;
        check::disjoint("scales", scales, &others)?;
        let norm = self.norm.job(Written::Quantized([values, scales]), added, device)?;
        Ok(QuantizingNorm { norm, quantization })
    }
}

impl Operation<2> for QuantizedNorm<'_, ()> {
    fn outputs(&self) -> Result<[Output; 2]> {
        self.quantize()?.outputs()
    }

    fn validate(&self, outputs: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        self.job(outputs, None, device)
    }
}

impl Operation<3> for QuantizedNorm<'_, Tensor<'_>> {
    fn outputs(&self) -> Result<[Output; 3]> {
        let ([values, scales], [sum]) = (self.quantize()?.outputs()?, self.norm.outputs()?);
        Ok([values, scales, sum])
    }

    fn validate(
        &self,
        [values, scales, sum]: [&Tensor<'_>; 3],
        device: Device,
    ) -> Result<impl Job> {
        self.job([values, scales], Some([&self.residual, sum]), device)
    }
}

/// The quantization of a norm's result: in its kernel if that can be, and else through scratch memory.
struct QuantizingNorm {
    norm: Normalizing,
    quantization: Quantization,
}

impl QuantizingNorm {
    /// # Safety
    /// As for [`Job::run`].
    unsafe fn run_apart(&self, queue: Option<&Queue>, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller, and the target has the shape of `x`.
        unsafe {
            self.quantization.run_after(queue, settings, self.quantization.x.dtype, |out| {
                self.norm.writing(out, None).run(queue, settings)
            })
        }
    }
}

impl Job for QuantizingNorm {
    fn is_empty(&self) -> bool {
        self.norm.is_empty()
    }

    unsafe fn cpu(&self, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.run_apart(None, settings) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        let Quantization { format, values, scales, .. } = self.quantization;
        // SAFETY: passed on from the caller.
        unsafe {
            match self.norm.can_quantize(format) {
                true => self.norm.writing(values, Some(scales)).gpu(queue, settings),
                false => self.run_apart(Some(queue), settings),
            }
        }
    }
}
