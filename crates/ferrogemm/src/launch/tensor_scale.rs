//! Launches the one or two passes that find NVFP4's scale for each matrix.

use super::cast;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::ops::matrices::Matrices;
use crate::plan::tensor_scale::{parts, plan};
use crate::{DType, Result, Settings};

/// # Safety
/// `x` and `out` must describe memory of the queue's device that outlasts the work.
pub(crate) unsafe fn run(
    queue: &Queue,
    settings: Settings,
    shape @ [batch, ..]: [usize; 3],
    x: Matrices,
    out: Matrices,
) -> Result<()> {
    let parts = parts(shape, queue.gpu.spec().sm_count);
    if parts == 1 {
        // SAFETY: passed on from the caller.
        return unsafe { cast::run(queue, &plan(shape, x, out, 1, settings)?) };
    }
    let scratch = Scratch::new(queue, batch * parts * size_of::<f32>())?;
    let (address, dtype) = (scratch.address(), DType::F32);
    let maxima = Matrices { address, dtype, batch_stride: parts, row_stride: 0, col_stride: 1 };
    // SAFETY: passed on from the caller, and scratch is released in stream order.
    unsafe {
        cast::run(queue, &plan(shape, x, maxima, parts, settings)?)?;
        cast::run(queue, &plan([batch, 1, parts], maxima, out, 1, settings)?)
    }
}
