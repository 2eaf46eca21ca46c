//! The TF32 projection and sums of squares on the host.

use super::Prenorm;
use crate::cpu::{lines, threads, zeros};
use crate::format::Factor;
use crate::op::Job;
use crate::ops::gemm::Product;
use crate::tensor::Matrices;
use crate::{Result, Settings};

/// Squares are summed in pieces this long, which keeps rounding errors small.
const PIECE: usize = 256;
/// The low bits of an FP32 fraction that TF32 lacks.
const DROPPED_BITS: u32 = 13;

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(crate) unsafe fn run(job: &Prenorm) -> Result<()> {
    // As on a GPU, the bits of a row never depend on M.
    let settings = Settings { batch_invariant: true, ..Settings::default() };
    let &Prenorm { splits, m, n, k, .. } = job;
    let mut rounded = zeros(n * k)?;
    for (row, line) in rounded.chunks_exact_mut(k.max(1)).enumerate() {
        // SAFETY: the line is one row of `b`.
        unsafe { lines::read(&job.b, [0, row, 0], line) };
        line.iter_mut().for_each(|value| *value = nearest_tf32(*value));
    }
    let b = Matrices { address: rounded.as_ptr() as u64, row_stride: k, col_stride: 1, ..job.b };

    for split in 0..splits {
        let share = job.share(split);
        let factor = |values: Matrices, rows| Factor {
            values: values.window([0, 0, share.start], [1, rows, share.len()]),
            scales: None,
        };
        let out = job.out.window([split, 0, 0], [1, m, n]);
        let product = Product::plain([1, m, n, share.len()], factor(job.a, m), factor(b, n), out);
        // SAFETY: the product reads part of `a` and of the rounded copy, and writes one split.
        unsafe { product.job().run(None, settings)? };
    }

    threads::for_each([1, splits, m], 0..threads::worthwhile(m * k), |_, [_, split, row]| {
        let (mut line, mut total) = ([0.0_f32; PIECE], 0.0);
        for piece in lines::pieces(job.share(split), PIECE) {
            let line = &mut line[..piece.len()];
            // SAFETY: the piece lies within the row.
            unsafe { lines::read(&job.a, [0, row, piece.start], line) };
            total += line.iter().map(|value| value * value).sum::<f32>();
        }
        // SAFETY: the element is this task's alone.
        unsafe { lines::write(&job.squares, [0, split, row], &[total]) };
    });
    Ok(())
}

/// Ties go to the even neighbour.
fn nearest_tf32(value: f32) -> f32 {
    if value.is_nan() {
        return value;
    }
    let bits = value.to_bits();
    let half = (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1);
    f32::from_bits((bits + half) >> DROPPED_BITS << DROPPED_BITS)
}
