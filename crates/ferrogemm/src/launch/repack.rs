//! The general path: copying an operand into a layout that TMA can address.

use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::ops::matrices::Matrices;
use crate::plan::repack::{plan, target};
use crate::{Error, Result, Settings};

/// Copies a validated view of 1- or 2-byte elements into scratch memory.
///
/// The copy has a column stride of one and a row stride that is a multiple of 16 bytes, even along
/// an axis of length one. A batch stride of zero stays zero.
pub(crate) fn repack(
    queue: &Queue,
    settings: Settings,
    source: Matrices,
    shape: [usize; 3],
) -> Result<(Scratch<'_>, Matrices)> {
    let (layout, bytes) = target(&source, shape);
    if bytes > isize::MAX as usize {
        return Err(Error::OutOfMemory { bytes });
    }
    let scratch = Scratch::new(queue, bytes)?;
    let target = Matrices { address: scratch.address(), ..layout };
    if !shape.contains(&0) {
        // SAFETY: the source is a validated view, and scratch is released in stream order.
        unsafe { super::cast::run(queue, &plan(&source, &target, shape, settings)?)? };
    }
    Ok((scratch, target))
}
