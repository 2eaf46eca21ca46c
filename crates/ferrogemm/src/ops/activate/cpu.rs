//! Gated activations on the host.

use super::Activating;
use crate::cpu::{lines, threads};
use crate::tensor::Matrices;

const PIECE: usize = 256;

/// # Safety
/// `job` and `out` must describe host memory of one shape, and nothing else may use `out`.
pub(super) unsafe fn run(job: &Activating, out: &Matrices) {
    let [batch, rows, cols] = job.shape;
    let threads = threads::worthwhile((batch * rows * cols).saturating_mul(4));
    threads::for_each([batch, rows, cols.div_ceil(PIECE)], 0..threads, |_, [batch, row, piece]| {
        let cols = lines::piece(piece, PIECE, cols);
        let start = [batch, row, cols.start];
        let (gates, ups) = (&mut [0.0; PIECE][..cols.len()], &mut [0.0; PIECE][..cols.len()]);
        // SAFETY: all three have this piece, and that of the output is this task's alone.
        unsafe {
            lines::read(&job.gate, start, gates);
            lines::read(&job.up, start, ups);
            job.activation.apply(job.limit, gates, ups);
            lines::write(out, start, gates);
        }
    });
}
