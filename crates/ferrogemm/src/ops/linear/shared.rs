//! One quantizing for several layers of one input, such as an attention's three projections.

use super::Linear;
use crate::cuda::driver::RawStream;
use crate::device::KernelPath;
use crate::format::Factor;
use crate::op::{Job, Temporary, rehearsal};
use crate::ops::gemm::{MOST_QUANTIZED_TOKENS, Planned, Product, replace_a};
use crate::tensor::Matrices;
use crate::{DType, Device, Format, Result, Stream, TensorMut};

const FORMAT: Format = Format::FP8_TOKEN;

/// An input in block FP8, whose memory goes back when this is dropped.
pub struct QuantizedInput {
    source: Source,
    factor: Factor,
    _memory: Option<Temporary<'static>>,
}

/// What was quantized, and the only stream on which the result is ready in time.
#[derive(Clone, Copy, PartialEq)]
struct Source {
    x: Matrices,
    shape: [usize; 2],
    device: Device,
    stream: Option<RawStream>,
}

impl Linear<'_> {
    /// Whether [`Linear::run_sharing`] could save anything. It checks no argument.
    #[doc(hidden)]
    pub fn may_share(&self, stream: &Stream) -> bool {
        // Hopper's GEMM quantizes these itself, which leaves no launch to spare.
        let has_few =
            self.x.values.shape().first().is_none_or(|&tokens| tokens <= MOST_QUANTIZED_TOKENS);
        let is_hopper = stream.queue().is_some_and(|queue| {
            KernelPath::of(queue.gpu.spec(), &stream.settings()) == KernelPath::Hopper
        });
        !(has_few && is_hopper)
            && self.weight.values.dtype() == DType::E4M3
            && self.weight.scales.is_some_and(|scales| scales.dtype() == DType::F32)
            && !rehearsal::is_rehearsing()
    }

    /// As [`Linear::run`], with its kernels and its bits. The quantized `x` comes from `kept` if that
    /// was made of the same view on the same stream, and is otherwise left there.
    ///
    /// The caller empties `kept` whenever the memory of `x` may have been written.
    #[doc(hidden)]
    pub fn run_sharing(
        &self,
        stream: &Stream,
        out: TensorMut<'_>,
        kept: &mut Option<QuantizedInput>,
    ) -> Result<()> {
        let validate = || self.job(&out.as_tensor(), stream.device());
        stream.submit_once("share a quantized input", validate, |mut job| {
            if self.may_share(stream) && job.quantizes_a == Some(FORMAT) && !job.is_empty() {
                let Product { a, m, k, .. } = job.product;
                let (device, raw) = (stream.device(), stream.queue().map(|queue| queue.raw));
                let source = Source { x: a.values, shape: [m, k], device, stream: raw };
                let input = match kept.take().filter(|input| input.source == source) {
                    Some(input) => input,
                    // SAFETY: the job describes `x` on the stream's device.
                    None => unsafe { QuantizedInput::new(source, job.product, stream) }?,
                };
                (job.product.a, job.quantizes_a) = (kept.insert(input).factor, None);
            }
            // SAFETY: the views are borrowed for this call, and `kept` is released in stream order.
            unsafe { job.run(stream.queue(), stream.settings()) }
        })
    }
}

impl QuantizedInput {
    /// # Safety
    /// The source must be memory of the stream's device that outlasts the work.
    unsafe fn new(source: Source, mut product: Product, stream: &Stream) -> Result<Self> {
        let mut memory = None;
        let quantization = replace_a(&mut product, FORMAT, |bytes| {
            Ok(memory.insert(Temporary::lasting(stream.queue(), bytes)?).address)
        })?;
        // SAFETY: passed on from the caller, and the new memory has room for both results.
        unsafe { quantization.run(stream.queue(), stream.settings()) }?;
        Ok(Self { source, factor: product.a, _memory: memory })
    }
}
