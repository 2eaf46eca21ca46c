//! Reading an operand of any format as FP32.

use super::lines;
use crate::format::{Factor, INT4_LARGEST, INT4_MIDDLE, PER_WORD, Scales};
use crate::tensor::Matrices;
use crate::{DType, E2M1x2, E8M0, bf16, f16};

/// Fills `line` with a row's values times their scales, from (batch, row, k) on. `k` starts a block.
///
/// # Safety
/// Those values must lie within the factor, in host memory.
pub(crate) unsafe fn read(factor: &Factor, at @ [batch, row, k]: [usize; 3], line: &mut [f32]) {
    // SAFETY: passed on from the caller, and every value has a scale.
    unsafe {
        match factor.values.dtype {
            DType::E2M1x2 => read_pairs(&factor.values, at, line, E2M1x2::to_f32),
            DType::I4x2 => read_pairs(&factor.values, at, line, int4_codes),
            _ => lines::read(&factor.values, at, line),
        }
        let Some(scales) = &factor.scales else { return };
        let first = k / scales.k_per_scale();
        for (index, block) in (first..).zip(line.chunks_mut(scales.k_per_scale())) {
            if factor.is_int4() {
                let stored = |bytes: Matrices| *(bytes.address_of(batch, row, index) as *const u8);
                let zero_point = f32::from(scales.zero_points.map_or(INT4_MIDDLE, stored));
                block.iter_mut().for_each(|code| *code -= zero_point);
            }
            multiply_by(block, scale(scales, [batch, row / scales.rows_per_scale(), index]));
        }
        if let Some(of_tensor) = &scales.of_tensor {
            multiply_by(line, lines::read_one(of_tensor, at));
        }
    }
}

pub(crate) fn int4_codes(pair: u8) -> [f32; 2] {
    [f32::from(pair & INT4_LARGEST), f32::from(pair >> 4)]
}

unsafe fn read_pairs<Pair: Copy>(
    values: &Matrices,
    [batch, row, k]: [usize; 3],
    line: &mut [f32],
    to_f32: impl Fn(Pair) -> [f32; 2],
) {
    let first = values.address_of(batch, row, k / 2) as *const Pair;
    let mut index = 0;
    while index < line.len() {
        // SAFETY: the caller of `read` vouches for the pair.
        [line[index], line[index + 1]] =
            to_f32(unsafe { *first.add(index / 2 * values.col_stride) });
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

/// The nearest BF16 or FP16 number.
pub(crate) fn rounded(value: f32, dtype: DType) -> f32 {
    if dtype == DType::F16 { f16::from_f32(value).to_f32() } else { bf16::from_f32(value).to_f32() }
}

pub(crate) fn multiply_by(line: &mut [f32], factor: f32) {
    for value in line {
        *value *= factor;
    }
}
