//! Launches a TF32 projection, and the sums of its pieces.

use super::Prenorm;
use super::plan::{TILE_ROWS, plan};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratches;
use crate::kernel::plain_map::PlainMap;
use crate::kernel::repack::repack;
use crate::kernel::{LINE_BYTES, tma};
use crate::op::Job;
use crate::ops::sum::{Partials, Sum};
use crate::tensor::Matrices;
use crate::{Result, Settings};

/// # Safety
/// `job` must describe borrowed views on the queue's device.
pub(crate) unsafe fn run(queue: &Queue, settings: Settings, job: &Prenorm) -> Result<()> {
    let &Prenorm { splits, m, n, k, .. } = job;
    let resources = queue.resources(&settings)?;
    let (kernel, launch, mut parameters) = plan(job, &resources, settings)?;
    let function = queue.gpu.function(&kernel)?;

    let mut copy = Scratches::<1>::new(queue);
    if k > 0 {
        let a = match tma::is_addressable(&job.a, m, k) {
            true => job.a,
            // SAFETY: `a` is a validated view, and scratch is released in stream order.
            false => unsafe {
                repack(queue, settings, job.a, [1, m, k], |bytes| copy.allocate(bytes))?
            },
        };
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
    let partials = (count > 1).then(|| Partials::new(Some(queue), [splits * count, n + 1, m]));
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
            unsafe {
                Sum { shape, terms, term_stride, count, c: None, out }.run(Some(queue), settings)?
            };
        }
    }
    Ok(())
}
