//! Single elements of host tensors, which may lie at any address, as those of a mapped file do.

use crate::DType;
use crate::tensor::Matrices;

/// A `T` with an alignment of one. Unlike `read_unaligned`, it costs nothing in unoptimised builds.
#[repr(C, packed)]
pub(super) struct Unaligned<T>(pub T);

/// An `i32` or `i64` at (row, column).
///
/// # Safety
/// The element must be readable host memory.
pub(crate) unsafe fn read_index(indices: &Matrices, [row, col]: [usize; 2]) -> i64 {
    let address = indices.address_of(0, row, col);
    // SAFETY: passed on from the caller.
    unsafe {
        match indices.dtype {
            DType::I64 => (address as *const i64).read_unaligned(),
            _ => (address as *const i32).read_unaligned().into(),
        }
    }
}

/// The same, or zero if it is negative.
///
/// # Safety
/// As for [`read_index`].
pub(crate) unsafe fn read_count(indices: &Matrices, at: [usize; 2]) -> usize {
    // SAFETY: passed on from the caller.
    unsafe { read_index(indices, at) }.max(0) as usize
}

/// The same, if it is one of `0..count`.
///
/// # Safety
/// As for [`read_index`].
pub(crate) unsafe fn read_within(
    indices: &Matrices,
    at: [usize; 2],
    count: usize,
) -> Option<usize> {
    // SAFETY: passed on from the caller.
    usize::try_from(unsafe { read_index(indices, at) }).ok().filter(|&index| index < count)
}

/// # Safety
/// The element must be an `i32` or `i64` in host memory that only this thread uses.
pub(crate) unsafe fn write_index(indices: &Matrices, [row, col]: [usize; 2], index: i32) {
    let address = indices.address_of(0, row, col);
    // SAFETY: passed on from the caller.
    unsafe {
        match indices.dtype {
            DType::I64 => (address as *mut i64).write_unaligned(index.into()),
            _ => (address as *mut i32).write_unaligned(index),
        }
    }
}
