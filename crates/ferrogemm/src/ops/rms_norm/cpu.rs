//! RMSNorm on the host.

use std::ops::Range;

use super::Normalizing;
use super::rows::Rows;
use crate::cpu::{lines, threads};

/// Squares are summed piece by piece, which keeps a long row's error small.
const PIECE: usize = 256;

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(super) unsafe fn run(job: &Normalizing) {
    let count = job.axes.count();
    let threads = threads::worthwhile((count * job.width).saturating_mul(4));
    threads::for_each([1, 1, count], 0..threads, |_, [.., row]| {
        let read = |rows: &Rows, cols: &Range<usize>| {
            let (source, mut line) = (rows.row(&job.axes, row), [0.0; PIECE]);
            // SAFETY: every tensor has this row and these columns.
            unsafe { lines::read(&source, [0, 0, cols.start], &mut line[..cols.len()]) };
            line
        };
        let write = |rows: &Rows, cols: &Range<usize>, line: [f32; PIECE]| {
            let target = rows.row(&job.axes, row);
            // SAFETY: the row is this task's alone.
            unsafe { lines::write(&target, [0, 0, cols.start], &line[..cols.len()]) };
        };
        let input = job.added.as_ref().map_or(&job.x, |[_, sum]| sum);
        let mut squares = 0.0;
        for cols in lines::pieces(0..job.width, PIECE) {
            if let Some([residual, sum]) = &job.added {
                let mut line = read(&job.x, &cols);
                line.iter_mut().zip(read(residual, &cols)).for_each(|(x, added)| *x += added);
                write(sum, &cols, line);
            }
            squares += read(input, &cols)[..cols.len()].iter().map(|x| x * x).sum::<f32>();
        }
        let scale = (squares / job.width as f32 + job.eps).sqrt().recip();
        for cols in lines::pieces(0..job.width, PIECE) {
            let mut line = read(input, &cols);
            for (x, weight) in line[..cols.len()].iter_mut().zip(read(&job.weight, &cols)) {
                *x = *x * scale * (job.offset + weight);
            }
            write(&job.out, &cols, line);
        }
    });
}
