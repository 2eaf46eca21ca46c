//! The form that validation reduces a quantization to.

use std::iter::repeat_n;

use super::{ScaleRule, WordOrder, block_fp8, int4, microscale};
use crate::cpu::{lines, threads};
use crate::cuda::queue::Queue;
use crate::kernel::VECTOR_BYTES;
use crate::op::{Job, Temporary};
use crate::tensor::Matrices;
use crate::{DType, Format, Result, Settings};

/// A validated [`Quantize`](super::Quantize).
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quantization {
    /// Batch, rows and columns of `x`.
    pub shape: [usize; 3],
    /// One of [`Format::NAMED`], or any INT4.
    pub format: Format,
    pub x: Matrices,
    pub values: Matrices,
    pub scales: Matrices,
    /// For FP32 scales.
    pub power_of_two_scales: bool,
    /// For E8M0 scales.
    pub rule: ScaleRule,
    /// For E4M3 scales.
    pub tensor_scale: Option<Matrices>,
    /// For INT4 that has them.
    pub zero_points: Option<Matrices>,
    /// For E8M0 scales that are packed into words, which also have block FP8's least `amax`.
    pub word_order: Option<WordOrder>,
}

impl Quantization {
    /// Into block FP8 or MXFP8, as the type of the scales says.
    pub fn of_activations(
        shape: [usize; 3],
        x: Matrices,
        values: Matrices,
        scales: Matrices,
    ) -> Self {
        Self {
            shape,
            format: if scales.dtype == DType::F32 { Format::FP8_TOKEN } else { Format::MXFP8 },
            x,
            values,
            scales,
            power_of_two_scales: false,
            // The OCP rule would clip a block's largest values.
            rule: ScaleRule::Ceil,
            tensor_scale: None,
            zero_points: None,
            word_order: None,
        }
    }

    /// The same work with rows and columns exchanged, if the format has a kernel that way too.
    pub(super) fn transposed(&self) -> Self {
        if !matches!(self.format, Format::FP8_TOKEN | Format::FP8_CHANNEL | Format::FP8_BLOCK) {
            return *self;
        }
        let ([batch, rows, cols], format) = (self.shape, self.format.t());
        let [x, values, scales] = [self.x, self.values, self.scales].map(Matrices::transposed);
        Self { shape: [batch, cols, rows], format, x, values, scales, ..*self }
    }

    /// Runs on what `fill` writes into scratch memory of that type, in place of `x`.
    ///
    /// # Safety
    /// As for [`Job::run`].
    pub unsafe fn run_after(
        &self,
        queue: Option<&Queue>,
        settings: Settings,
        dtype: DType,
        fill: impl FnOnce(Matrices) -> Result<()>,
    ) -> Result<()> {
        let [batch, rows, cols] = self.shape;
        let stride = cols.next_multiple_of(VECTOR_BYTES);
        let memory = Temporary::new(queue, (batch * rows).saturating_mul(stride * dtype.size()))?;
        let stack = Matrices {
            batch_stride: rows * stride,
            ..Matrices::rows(memory.address, dtype, stride)
        };
        let x = stack.window([0; 3], self.shape);
        fill(x)?;
        // SAFETY: passed on from the caller, and the memory is released in stream order.
        unsafe { Self { x, ..*self }.run(queue, settings) }
    }

    /// Visits each block of a format whose blocks are short runs of one row, with its place and its
    /// part of `x`. Threads share the work.
    ///
    /// # Safety
    /// `x` must be host memory.
    pub(super) unsafe fn for_each_run(&self, visit: impl Fn([usize; 3], &mut [f32]) + Sync) {
        /// Rows and columns of one task.
        const TILE: usize = 256;
        let ([batch, rows, cols], [_, len]) = (self.shape, self.format.block());
        let counts = [batch, rows.div_ceil(TILE), cols.div_ceil(TILE)];
        let buffers = repeat_n([0.0; TILE], threads::worthwhile(batch * rows * cols));
        threads::for_each(counts, buffers, |buffer, [batch, tile_row, tile_col]| {
            let cols = lines::piece(tile_col, TILE, cols);
            let line = &mut buffer[..cols.len()];
            for row in lines::piece(tile_row, TILE, rows) {
                // SAFETY: the tile lies within `x`.
                unsafe { lines::read(&self.x, [batch, row, cols.start], line) };
                for (col, run) in cols.clone().step_by(len).zip(line.chunks_mut(len)) {
                    visit([batch, row, col], run);
                }
            }
        });
    }
}

impl Job for Quantization {
    fn is_empty(&self) -> bool {
        let [batch, rows, cols] = self.shape;
        batch == 0 || self.format.scale_shape(rows, cols).contains(&0)
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.format.scale() {
                DType::F32 => block_fp8::cpu::quantize(self),
                DType::BF16 | DType::F16 => int4::cpu::quantize(self),
                _ => microscale::cpu::quantize(self),
            }
        }
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.format.scale() {
                DType::F32 => block_fp8::gpu::plan(self, settings)?.enqueue(queue),
                DType::BF16 | DType::F16 => int4::gpu::plan(self, settings)?.enqueue(queue),
                _ => microscale::gpu::plan(self, settings)?.enqueue(queue),
            }
        }
    }
}
