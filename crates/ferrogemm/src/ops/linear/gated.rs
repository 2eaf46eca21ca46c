//! The second half of a gated MLP: the activation writes what the product reads.

use std::sync::Arc;

use super::Linear;
use super::rehearsal::GatedCall;
use crate::cuda::queue::Queue;
use crate::format::Factor;
use crate::kernel::VECTOR_BYTES;
use crate::op::rehearsal::LayerCall;
use crate::op::{Job, Operation, Output, Temporary};
use crate::ops::activate::Activating;
use crate::ops::gemm::{GemmJob, Planned, Product, replace_a};
use crate::tensor::{Matrices, check};
use crate::{Activate, Activation, Device, Format, Result, Settings, Tensor};

/// A linear layer of `activation(gate, up)`.
#[derive(Clone, Copy, Debug)]
pub struct GatedLinear<'a> {
    /// Its `x` is the gate, in floats.
    pub linear: Linear<'a>,
    /// Like the gate.
    pub up: Tensor<'a>,
    /// One with a gate.
    pub activation: Activation,
    /// As for [`Activate::clamp`].
    pub limit: Option<f32>,
}

impl Operation<1> for GatedLinear<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        self.linear.outputs()
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let Self { linear, up, activation, limit } = *self;
        let activate = Activate::new(linear.x.values, up, activation);
        let activate = limit.map_or(activate, |limit| activate.clamp(limit));
        let (shape, product) = (activate.checked_shape(device)?, linear.job(out, device)?);
        check::disjoint("out", out, &[("up", Some(&up))])?;
        let activating = activate.job(shape, product.product.a.values, None);
        Ok(GatedJob { activating, product })
    }

    fn as_layer(&self, [out]: [&Tensor<'_>; 1]) -> Option<Arc<dyn LayerCall>> {
        Some(Arc::new(GatedCall::new(self, out.dtype())))
    }
}

/// Until it runs, the gate stands in for the memory between the two.
struct GatedJob {
    activating: Activating,
    product: GemmJob,
}

impl GatedJob {
    /// # Safety
    /// As for [`Job::run`].
    unsafe fn run_parts(&self, queue: Option<&Queue>, settings: Settings) -> Result<()> {
        let (mut job, mut memory) = (self.product, None);
        let mut allocate = |bytes| Ok(memory.insert(Temporary::new(queue, bytes)?).address);
        let Product { a, m, k, .. } = job.product;
        // Hopper quantizes to MXFP8 within a pass that it makes anyway.
        let (out, scales) = match job.quantizes_a.take_if(|format| *format == Format::FP8_TOKEN) {
            Some(format) => {
                let quantization = replace_a(&mut job.product, format, allocate)?;
                (quantization.values, Some(quantization.scales))
            }
            None => {
                let (dtype, stride) = (a.values.dtype, k.next_multiple_of(VECTOR_BYTES));
                let address = allocate(m.saturating_mul(stride * dtype.size()))?;
                let rows = Matrices::rows(address, dtype, stride).window([0; 3], [1, m, k]);
                job.product.a = Factor::plain(rows);
                (rows, None)
            }
        };
        // SAFETY: passed on from the caller. The new memory has room for the activation's result,
        // and is released in stream order.
        unsafe {
            Activating { out, scales, ..self.activating }.run(queue, settings)?;
            GemmJob { follows_activation: true, ..job }.run(queue, settings)
        }
    }
}

impl Job for GatedJob {
    fn is_empty(&self) -> bool {
        self.product.is_empty()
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
