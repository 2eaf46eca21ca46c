//! Launches a TF32 projection, and the sums of its pieces.

use super::repack::repack;
use super::tma;
use crate::cuda::queue::Queue;
use crate::ops::matrices::Matrices;
use crate::ops::prenorm::Prenorm;
use crate::ops::sum::{Partials, Sum};
use crate::plan::gemm::problem::{LINE_BYTES, Resources};
use crate::plan::plain_map::PlainMap;
use crate::plan::prenorm::{TILE_ROWS, plan};
use crate::{Result, Stream};

/// # Safety
/// `job` must describe borrowed views on the device of `stream`, whose queue is `queue`.
pub(crate) unsafe fn run(stream: &Stream, queue: &Queue, job: &Prenorm) -> Result<()> {
    let (settings, &Prenorm { splits, m, n, k, .. }) = (stream.settings(), job);
    let resources = Resources::new(queue.gpu.spec(), &settings)?;
    let (kernel, launch, mut parameters) = plan(job, &resources, settings)?;
    let function = queue.gpu.function(&kernel)?;

    let needs_copy = k > 0 && !tma::is_addressable(&job.a, m, k);
    let copy = needs_copy.then(|| repack(queue, settings, job.a, [1, m, k])).transpose()?;
    if k > 0 {
        let a = copy.as_ref().map_or(job.a, |(_, copy)| *copy);
        let box_rows = TILE_ROWS.min(m as u32);
        parameters.a_map = match kernel.is_portable {
            true => PlainMap::encode(&a, m, k),
            false => tma::encode(queue, &a, [1, m, k], box_rows, LINE_BYTES)?,
        };
        parameters.a_box_bytes = box_rows * LINE_BYTES;
    }

    // Each piece holds its M by N products, then its M sums of squares.
    let count = parameters.pieces as usize;
    let term_stride = m * (n + 1);
    let partials = (count > 1).then(|| Partials::new(stream, [splits * count, n + 1, m]));
    let partials = partials.transpose()?;
    let (out, squares) = partials.as_ref().map_or((job.out, job.squares), |partials| {
        let whole = partials.matrices;
        let address = whole.address + (m * n * size_of::<f32>()) as u64;
        (
            Matrices { row_stride: n, col_stride: 1, ..whole },
            Matrices { address, batch_stride: 0, row_stride: term_stride, ..whole },
        )
    });
    (parameters.b, parameters.out, parameters.squares) = (job.b.into(), out.into(), squares.into());
    // SAFETY: the parameters describe validated views, and scratch that outlives the kernel.
    unsafe { queue.launch(function, &launch, &parameters)? };

    if partials.is_some() {
        let split_stride = count * term_stride;
        for (shape, terms, out) in [
            ([splits, m, n], Matrices { batch_stride: split_stride, ..out }, job.out),
            ([1, splits, m], Matrices { row_stride: split_stride, ..squares }, job.squares),
        ] {
            // SAFETY: the kernel wrote every piece, and the outputs are validated views.
            unsafe { Sum { shape, terms, term_stride, count, c: None, out }.run(stream)? };
        }
    }
    Ok(())
}
