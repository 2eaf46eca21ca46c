//! Runs a sublayer's norm into scratch memory, and its products from there.

use crate::cuda::queue::Queue;
use crate::format::Factor;
use crate::kernel::VECTOR_BYTES;
use crate::op::{Job, Temporary};
use crate::ops::gemm::{GemmJob, quantize_rows};
use crate::ops::moe::Layer;
use crate::ops::rms_norm::Normalizing;
use crate::tensor::Matrices;
use crate::{Format, Result, Settings};

/// Until it runs, the body reads the norm's input.
pub(super) struct SublayerJob {
    pub norm: Option<Normalizing>,
    pub body: Body,
}

#[derive(Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a warm call allocates nothing")]
pub(super) enum Body {
    Linear(GemmJob),
    Mlp(Layer),
}

impl Body {
    /// The tokens, their number and width, and what they are to be quantized to.
    fn input(&self) -> (Matrices, [usize; 2], Option<Format>) {
        match self {
            Self::Linear(GemmJob { product, quantizes_a, .. }) => {
                (product.a.values, [product.m, product.k], *quantizes_a)
            }
            Self::Mlp(layer) => {
                (layer.x.values, [layer.tokens, layer.hidden], layer.gate_up.rows.format())
            }
        }
    }

    fn reading(mut self, x: Factor) -> Self {
        match &mut self {
            Self::Linear(job) => {
                (job.product.a, job.quantizes_a) =
                    (x, job.quantizes_a.filter(|_| x.scales.is_none()));
            }
            Self::Mlp(layer) => layer.x = x,
        }
        self
    }
}

impl SublayerJob {
    /// # Safety
    /// As for [`Job::run`].
    unsafe fn run_parts(&self, queue: Option<&Queue>, settings: Settings) -> Result<()> {
        let (mut body, mut memory) = (self.body, None);
        if let Some(norm) = self.norm {
            let mut allocate = |bytes| Ok(memory.insert(Temporary::new(queue, bytes)?).address);
            let (x, [tokens, width], format) = body.input();
            let normalized = match format {
                Some(format @ Format::FP8_TOKEN)
                    if queue.is_some() && norm.can_quantize(format) =>
                {
                    quantize_rows(x, [tokens, width], format, allocate)?.0
                }
                _ => {
                    let stride = width.next_multiple_of(VECTOR_BYTES);
                    let address = allocate(tokens.saturating_mul(stride * x.dtype.size()))?;
                    let rows = Matrices::rows(address, x.dtype, stride);
                    Factor::plain(rows.window([0; 3], [1, tokens, width]))
                }
            };
            let norm = norm.writing(normalized.values, normalized.scales.map(|of| of.entries));
            // SAFETY: passed on from the caller, and the new memory has room for the result.
            unsafe { norm.run(queue, settings) }?;
            body = body.reading(normalized);
        }
        // SAFETY: passed on from the caller, and the memory is released in stream order.
        unsafe {
            match body {
                Body::Linear(job) => job.run(queue, settings),
                Body::Mlp(layer) => layer.run(queue, settings),
            }
        }
    }
}

impl Job for SublayerJob {
    fn is_empty(&self) -> bool {
        let (_, [tokens, _], _) = self.body.input();
        tokens == 0
    }

    unsafe fn cpu(&self, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.run_parts(None, settings) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.run_parts(Some(queue), settings) }
    }
}
