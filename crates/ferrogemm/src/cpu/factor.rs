//! Reading an operand of any format as FP32.

use super::lines;
use crate::format::{Factor, PER_WORD, Scales};
use crate::tensor::Matrices;
use crate::{DType, E2M1x2, E8M0};

/// Fills `line` with a row's values times their scales, from (batch, row, k) on. `k` starts a block.
///
/// # Safety
/// Those values must lie within the factor, in host memory.
pub(crate) unsafe fn read(factor: &Factor, at @ [batch, row, k]: [usize; 3], line: &mut [f32]) {
    // SAFETY: passed on from the caller, and every value has a scale.
    unsafe {
        match factor.values.dtype {
            DType::E2M1x2 => read_fp4(&factor.values, at, line),
            _ => lines::read(&factor.values, at, line),
        }
        let Some(scales) = &factor.scales else { return };
        let first = k / scales.k_per_scale();
        for (index, block) in (first..).zip(line.chunks_mut(scales.k_per_scale())) {
            multiply_by(block, scale(scales, [batch, row / scales.rows_per_scale(), index]));
        }
        if let Some(of_tensor) = &scales.of_tensor {
            multiply_by(line, lines::read_one(of_tensor, at));
        }
    }
}

unsafe fn read_fp4(values: &Matrices, [batch, row, k]: [usize; 3], line: &mut [f32]) {
    let first = values.address_of(batch, row, k / 2) as *const E2M1x2;
    let mut index = 0;
    while index < line.len() {
        // SAFETY: the caller of `read` vouches for the pair.
        [line[index], line[index + 1]] =
            unsafe { *first.add(index / 2 * values.col_stride) }.to_f32();
        index += 2;
    }
}

unsafe fn scale(scales: &Scales, at @ [batch, row, index]: [usize; 3]) -> f32 {
    // SAFETY: the caller of `read` vouches for the scale.
    unsafe {
        if scales.entries.dtype != DType::I32 {
            return lines::read_one(&scales.entries, at);
        }
        let word = scales.entries.address_of(batch, row, index / PER_WORD) as *const E8M0;
        word.add(index % PER_WORD).read().to_f32()
    }
}

pub(crate) fn multiply_by(line: &mut [f32], factor: f32) {
    for value in line {
        *value *= factor;
    }
}
