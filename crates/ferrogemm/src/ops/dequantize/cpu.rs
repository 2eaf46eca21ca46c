//! Dequantizing on the host.

use std::iter::repeat_n;

use super::Dequantization;
use crate::cpu::{factor, lines, threads};
use crate::format::{Factor, SCALE_BLOCK};

/// # Safety
/// `job` must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run(job: &Dequantization) {
    let &Dequantization { shape: [batch, rows, cols], values, scales, out } = job;
    let counts = [batch, rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)];
    let buffers = repeat_n([[0.0; SCALE_BLOCK]; 2], threads::worthwhile(batch * rows * cols));
    threads::for_each(counts, buffers, |[line, factors], [batch, tile_row, tile_col]| {
        let cols = lines::piece(tile_col, SCALE_BLOCK, cols);
        let (line, factors) = (&mut line[..cols.len()], &mut factors[..cols.len()]);
        for row in lines::piece(tile_row, SCALE_BLOCK, rows) {
            let start = [batch, row, cols.start];
            // SAFETY: the tile lies within the tensors, and no other task has it.
            unsafe {
                if scales.k_per_scale() == 1 {
                    let first = [batch, row / scales.rows_per_scale(), cols.start];
                    lines::read(&scales.entries, first, factors);
                    lines::read(&values, start, line);
                    line.iter_mut().zip(&*factors).for_each(|(value, scale)| *value *= scale);
                } else {
                    factor::read(&Factor { values, scales: Some(scales) }, start, line);
                }
                lines::write(&out, start, line);
            }
        }
    });
}
