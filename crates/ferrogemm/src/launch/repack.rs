//! The general path: copying an operand into a layout that TMA can address.

use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::ops::matrices::Matrices;
use crate::plan::repack::{plan, target};
use crate::{Result, Settings};

/// Scratch memory in the layout of [`repack`]'s copies, for a stack of `like`'s type.
pub(super) fn room(
    queue: &Queue,
    like: Matrices,
    shape: [usize; 3],
) -> Result<(Scratch<'_>, Matrices)> {
    let (layout, bytes) = target(&like, shape);
    let scratch = Scratch::new(queue, bytes)?;
    let address = scratch.address();
    Ok((scratch, Matrices { address, ..layout }))
}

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
    let (scratch, target) = room(queue, source, shape)?;
    if !shape.contains(&0) {
        // SAFETY: the source is a validated view, and scratch is released in stream order.
        unsafe { super::cast::run(queue, &plan(&source, &target, shape, settings)?)? };
    }
    Ok((scratch, target))
}

/// Copies `count` non-empty, validated stacks of one type and shape into one packed stack, taking a
/// matrix from each in turn.
pub(crate) fn interleave(
    queue: &Queue,
    settings: Settings,
    count: usize,
    source: impl Fn(usize) -> Matrices,
    shape @ [batch, rows, cols]: [usize; 3],
) -> Result<(Scratch<'_>, Matrices)> {
    let dtype = source(0).dtype;
    let scratch = Scratch::new(queue, count * batch * rows * cols * dtype.size())?;
    let (address, batch_stride) = (scratch.address(), rows * cols);
    let whole = Matrices { address, dtype, batch_stride, row_stride: cols, col_stride: 1 };
    for index in 0..count {
        let address = whole.address_of(index, 0, 0);
        let target = Matrices { address, batch_stride: count * batch_stride, ..whole };
        // SAFETY: as in `repack`.
        unsafe { super::cast::run(queue, &plan(&source(index), &target, shape, settings)?)? };
    }
    Ok((scratch, whole))
}
