//! Adding up partial results on the host.

use super::Sum;
use crate::cpu::{lines, threads};
use crate::tensor::Matrices;

const PIECE: usize = 256;

/// # Safety
/// `sum` must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run(sum: &Sum) {
    let [batch, rows, cols] = sum.shape;
    let threads = threads::worthwhile((batch * rows * cols).saturating_mul(sum.count + 1));
    threads::for_each([batch, rows, cols.div_ceil(PIECE)], 0..threads, |_, [batch, row, piece]| {
        let cols = lines::piece(piece, PIECE, cols);
        let start = [batch, row, cols.start];
        let (totals, line) = (&mut [0.0; PIECE][..cols.len()], &mut [0.0; PIECE][..cols.len()]);
        let terms = (0..sum.count).map(|term| Matrices {
            address: sum.terms.address + (term * sum.term_stride * size_of::<f32>()) as u64,
            ..sum.terms
        });
        for source in terms.chain(sum.c) {
            // SAFETY: every term, and `c`, has the output's shape.
            unsafe { lines::read(&source, start, line) };
            totals.iter_mut().zip(&*line).for_each(|(total, value)| *total += value);
        }
        // SAFETY: the piece is this task's alone.
        unsafe { lines::write(&sum.out, start, totals) };
    });
}
