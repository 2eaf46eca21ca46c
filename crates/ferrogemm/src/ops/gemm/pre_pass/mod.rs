//! The kernels that may run before a GEMM.

mod conversion;
mod dequantize_k_groups;
pub(super) mod dequantize_layer;
pub(super) mod k_group_table;
pub(super) mod label_runs;
pub(super) mod quantize;
pub(super) mod unpack_scales;

pub(super) use conversion::Conversion;

use super::job::GemmJob;
use super::tiled::microscales;
use crate::cuda::queue::Queue;
use crate::kernel::repack::repack;
use crate::op::Job;
use crate::{DType, Format, Result, Settings};

/// What a plan does to the operands, in this order. Pairs are for `a` and `b`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PrePasses {
    pub quantizes_a: Option<Format>,
    pub conversion: Option<Conversion>,
    /// Whether the values are copied into aligned rows.
    pub repacks_values: [bool; 2],
    /// Whether the scales are copied into aligned words.
    pub repacks_scales: [bool; 2],
}

impl PrePasses {
    /// Enqueues them, and points the job at their results.
    ///
    /// # Safety
    /// The job's memory and what `allocate` gives must be on the queue's device, and outlast the work.
    pub unsafe fn enqueue(
        &self,
        queue: &Queue,
        settings: Settings,
        job: &mut GemmJob,
        mut allocate: impl FnMut(usize) -> Result<u64>,
    ) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            if let Some(format) = self.quantizes_a {
                quantize::replace_a(&mut job.product, format, &mut allocate)?
                    .run(Some(queue), settings)?;
            }
            if let Some(conversion) = self.conversion {
                let target = conversion.target(job, &mut allocate)?;
                conversion.enqueue(queue, settings, job, &target)?;
                *job = target;
            }
            let product = &mut job.product;
            let (batch, k) = (product.batch, product.k);
            let sides = [(&mut product.a, product.m), (&mut product.b, product.n)];
            for (side, (factor, len)) in sides.into_iter().enumerate() {
                if self.repacks_values[side] {
                    let shape = [batch, len, k / factor.values.dtype.values_per_element()];
                    factor.values = repack(queue, settings, factor.values, shape, &mut allocate)?;
                }
                if let Some(scales) = factor.scales.as_mut().filter(|_| self.repacks_scales[side]) {
                    let shape = microscales::scale_shape(scales, [batch, len, k]);
                    scales.entries = repack(queue, settings, scales.entries, shape, &mut allocate)?;
                    if let Some(bytes) = &mut scales.zero_points {
                        *bytes = repack(queue, settings, *bytes, shape, &mut allocate)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Each of them in words.
    pub fn describe(&self) -> Vec<String> {
        let quantization = self.quantizes_a.map(|format| format!("quantize a to {format}"));
        let conversion = self.conversion.map(|conversion| match conversion {
            Conversion::UnpackScales => "unpack E8M0 scales to FP32".into(),
            Conversion::Dequantize(DType::F16) => "dequantize to FP16".into(),
            Conversion::Dequantize(_) => "dequantize to BF16".into(),
            Conversion::DequantizeLayer => "round a to mxfp8, and dequantize both to BF16".into(),
        });
        let repacks = ["a", "b"].into_iter().enumerate().flat_map(|(side, name)| {
            let values = self.repacks_values[side].then(|| format!("repack {name}"));
            values
                .into_iter()
                .chain(self.repacks_scales[side].then(|| format!("repack {name}'s scales")))
        });
        quantization.into_iter().chain(conversion).chain(repacks).collect()
    }
}
