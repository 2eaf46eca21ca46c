//! Finds NVFP4's scale on the host.

use std::iter::repeat_n;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::cpu::{lines, threads};
use crate::tensor::Matrices;
use crate::{E2M1x2, E4M3};

/// Rows and columns of one task.
const TILE: usize = 256;

/// # Safety
/// Both must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run([batch, rows, cols]: [usize; 3], x: &Matrices, out: &Matrices) {
    /// 2^-117, which keeps its product with any block's scale invertible.
    const SMALLEST: f32 = 512.0 * f32::MIN_POSITIVE;
    for batch in 0..batch {
        let amax = AtomicU32::new(0);
        let counts = [1, rows.div_ceil(TILE), cols.div_ceil(TILE)];
        let buffers = repeat_n([0.0; TILE], threads::worthwhile(rows * cols));
        threads::for_each(counts, buffers, |buffer, [_, tile_row, tile_col]| {
            let cols = lines::piece(tile_col, TILE, cols);
            let line = &mut buffer[..cols.len()];
            for row in lines::piece(tile_row, TILE, rows) {
                // SAFETY: the tile lies within `x`.
                unsafe { lines::read(x, [batch, row, cols.start], line) };
                let magnitudes = line.iter().map(|value| value.abs().to_bits());
                let largest = magnitudes.filter(|&bits| bits < f32::INFINITY.to_bits()).max();
                amax.fetch_max(largest.unwrap_or(0), Relaxed);
            }
        });
        let scale = f32::from_bits(amax.into_inner()) / (E4M3::MAX.to_f32() * E2M1x2::LARGEST);
        // SAFETY: passed on from the caller.
        unsafe { lines::write(out, [batch, 0, 0], &[scale.max(SMALLEST)]) };
    }
}
