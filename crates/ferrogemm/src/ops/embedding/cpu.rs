//! The embedding look-up on the host.

use super::LookUp;
use crate::cpu::{element, lines, threads};

const PIECE: usize = 256;

/// # Safety
/// `job` must describe host memory, with an output that nothing else uses.
pub(super) unsafe fn run(job: &LookUp) {
    let [batch, count, width] = job.shape;
    let threads = threads::worthwhile(batch * count * width);
    threads::for_each([1, batch, count], 0..threads, |_, [_, batch, row]| {
        // SAFETY: the token and its row lie within their tensors, and the result is this task's alone.
        unsafe {
            let token = element::read_within(&job.tokens, [batch, row], job.vocabulary);
            for cols in lines::pieces(0..width, PIECE) {
                let line = &mut [0.0; PIECE][..cols.len()];
                if let Some(token) = token {
                    lines::read(&job.table, [0, token, cols.start], line);
                }
                lines::write(&job.out, [batch, row, cols.start], line);
            }
        }
    });
}
