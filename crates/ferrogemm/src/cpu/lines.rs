//! Moving part of a matrix row between its own type and FP32.

use std::ops::Range;
use std::slice;

use half::slice::HalfFloatSliceExt;

use super::element::Unaligned;
use crate::tensor::Matrices;
use crate::{DType, E4M3, E5M2, E8M0, bf16, f16};

/// The `index`th piece of an axis of `size` that is cut every `step`.
pub(crate) fn piece(index: usize, step: usize, size: usize) -> Range<usize> {
    index * step..size.min((index + 1) * step)
}

/// `range` in pieces of at most `step`.
pub(crate) fn pieces(range: Range<usize>, step: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(step).map(move |start| start..range.end.min(start + step))
}

/// Fills `line` from the row's elements, starting at (batch, row, column).
///
/// # Safety
/// Those elements must be readable host memory of a floating-point type.
pub(crate) unsafe fn read(source: &Matrices, [batch, row, col]: [usize; 3], line: &mut [f32]) {
    let (address, stride) = (source.address_of(batch, row, col), source.col_stride);
    // SAFETY: passed on from the caller.
    unsafe {
        match source.dtype {
            DType::E4M3 => gather(address, stride, line, E4M3::to_f32),
            DType::E5M2 => gather(address, stride, line, E5M2::to_f32),
            DType::E8M0 => gather(address, stride, line, E8M0::to_f32),
            DType::BF16 => gather(address, stride, line, |bits: u16| {
                f32::from_bits((bits as u32) << u16::BITS)
            }),
            DType::F16 if is_slice::<f16>(address, stride) => {
                slice::from_raw_parts(address as *const f16, line.len()).convert_to_f32_slice(line);
            }
            DType::F16 => gather(address, stride, line, f16::to_f32),
            DType::F32 => gather(address, stride, line, |value: f32| value),
            DType::U8 | DType::E2M1x2 | DType::I4x2 | DType::I32 | DType::I64 => {
                unreachable!("validation admits only floats")
            }
        }
    }
}

/// One element, as [`read`] gives it and on the same terms.
pub(crate) unsafe fn read_one(source: &Matrices, at: [usize; 3]) -> f32 {
    let mut line = [0.0];
    // SAFETY: passed on from the caller.
    unsafe { read(source, at, &mut line) };
    line[0]
}

/// Rounds `line` into the row's elements, starting at (batch, row, column).
///
/// # Safety
/// Those elements must be host memory of a floating-point type that only this thread uses.
pub(crate) unsafe fn write(target: &Matrices, [batch, row, col]: [usize; 3], line: &[f32]) {
    let (address, stride) = (target.address_of(batch, row, col), target.col_stride);
    // SAFETY: passed on from the caller.
    unsafe {
        match target.dtype {
            DType::E4M3 => scatter(address, stride, line, E4M3::from_f32),
            DType::E5M2 => scatter(address, stride, line, E5M2::from_f32),
            DType::BF16 => scatter(address, stride, line, bf16::from_f32),
            DType::F16 if is_slice::<f16>(address, stride) => {
                slice::from_raw_parts_mut(address as *mut f16, line.len())
                    .convert_from_f32_slice(line);
            }
            DType::F16 => scatter(address, stride, line, f16::from_f32),
            DType::F32 => scatter(address, stride, line, |value| value),
            DType::E8M0 | DType::U8 | DType::E2M1x2 | DType::I4x2 | DType::I32 | DType::I64 => {
                unreachable!("validation admits only floats")
            }
        }
    }
}

fn is_slice<T>(address: u64, stride: usize) -> bool {
    stride == 1 && (address as *const T).is_aligned()
}

// The compiler gives these loops a vectorised version for a stride of one. They are `while` loops
// because iterators are several times slower in unoptimised builds.

unsafe fn gather<T: Copy>(
    address: u64,
    stride: usize,
    line: &mut [f32],
    to_f32: impl Fn(T) -> f32,
) {
    let mut index = 0;
    while index < line.len() {
        // SAFETY: the caller of `read` vouches for the element.
        line[index] = to_f32(unsafe { (*(address as *const Unaligned<T>).add(index * stride)).0 });
        index += 1;
    }
}

unsafe fn scatter<T: Copy>(address: u64, stride: usize, line: &[f32], round: impl Fn(f32) -> T) {
    let mut index = 0;
    while index < line.len() {
        // SAFETY: the caller of `write` vouches for the element.
        unsafe { (*(address as *mut Unaligned<T>).add(index * stride)).0 = round(line[index]) };
        index += 1;
    }
}
