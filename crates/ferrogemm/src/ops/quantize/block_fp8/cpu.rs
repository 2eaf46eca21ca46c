//! Block quantization on the host. `kernels/common/block_scale.cuh` has the same arithmetic.

use std::iter::repeat_n;
use std::ops::Range;

use crate::cpu::{lines, threads};
use crate::format::SCALE_BLOCK;
use crate::ops::quantize::{Quantization, SMALLEST_AMAX};
use crate::{E4M3, Format};

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(crate) unsafe fn quantize(job: &Quantization) {
    let job = &if job.format == Format::FP8_CHANNEL { job.transposed() } else { *job };
    let [batch, rows, cols] = job.shape;
    let height = if job.format == Format::FP8_BLOCK { SCALE_BLOCK } else { 1 };
    let width = if job.format == Format::FP8_ROW { cols } else { SCALE_BLOCK };
    let counts = [batch, rows.div_ceil(SCALE_BLOCK), job.format.scale_shape(rows, cols)[1]];
    let buffers = repeat_n([0.0; SCALE_BLOCK], threads::worthwhile(batch * rows * cols));
    threads::for_each(counts, buffers, |buffer, [batch, band, block_col]| {
        let cols = lines::piece(block_col, width, cols);
        for rows in lines::pieces(lines::piece(band, SCALE_BLOCK, rows), height) {
            // SAFETY: the block lies within the tensors, and no other task has it.
            unsafe {
                let scale = quantize_block(job, batch, &rows, &cols, buffer);
                lines::write(&job.scales, [batch, rows.start / height, block_col], &[scale]);
            }
        }
    });
}

/// Writes one block's values and returns its scale.
unsafe fn quantize_block(
    job: &Quantization,
    batch: usize,
    rows: &Range<usize>,
    cols: &Range<usize>,
    buffer: &mut [f32; SCALE_BLOCK],
) -> f32 {
    let parts = || {
        rows.clone().flat_map(|row| {
            (lines::pieces(cols.clone(), SCALE_BLOCK))
                .map(move |part| ([batch, row, part.start], part.len()))
        })
    };
    // Magnitudes order as their bits do, with NaN above infinity.
    let mut amax = 0;
    for (start, len) in parts() {
        // SAFETY: the caller's block lies within `x`.
        unsafe { lines::read(&job.x, start, &mut buffer[..len]) };
        amax = buffer[..len].iter().fold(amax, |amax, value| value.abs().to_bits().max(amax));
    }
    let scale = block_scale(f32::from_bits(amax), job.power_of_two_scales);
    let reciprocal = 1.0 / scale;
    for (start, len) in parts() {
        let line = &mut buffer[..len];
        // SAFETY: the caller's block lies within `x` and `values`.
        unsafe {
            lines::read(&job.x, start, line);
            line.iter_mut().for_each(|value| *value *= reciprocal);
            lines::write(&job.values, start, line);
        }
    }
    scale
}

pub(crate) fn block_scale(amax: f32, power_of_two: bool) -> f32 {
    const FRACTION: u32 = (1 << 23) - 1;
    if !amax.is_finite() {
        return f32::NAN;
    }
    let scale = amax.max(SMALLEST_AMAX) / E4M3::MAX.to_f32();
    if power_of_two { f32::from_bits((scale.to_bits() + FRACTION) & !FRACTION) } else { scale }
}
