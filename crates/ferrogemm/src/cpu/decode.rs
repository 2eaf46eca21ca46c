//! Reading an operand of any format as FP32.

use std::iter::repeat_n;

use super::{lines, threads};
use crate::narrow::E2M1_VALUES;
use crate::ops::dequantize::Decoding;
use crate::ops::matrices::Matrices;
use crate::ops::operand::{Factor, SCALE_BLOCK};
use crate::ops::pack_scales::PER_WORD;
use crate::ops::scales::Scales;
use crate::{DType, E8M0};

/// Fills `line` with a row's values times their scales, from (batch, row, k) on. `k` starts a block.
///
/// # Safety
/// Those values must lie within the factor, in host memory.
pub(super) unsafe fn read(factor: &Factor, at @ [batch, row, k]: [usize; 3], line: &mut [f32]) {
    // SAFETY: passed on from the caller, and every value has a scale.
    unsafe {
        match factor.values.dtype {
            DType::U8 => read_fp4(&factor.values, at, line),
            _ => lines::read(&factor.values, at, line),
        }
        let Some(scales) = &factor.scales else { return };
        let first = k / scales.k_per_scale;
        for (index, block) in (first..).zip(line.chunks_mut(scales.k_per_scale)) {
            multiply_by(block, scale(scales, [batch, row / scales.rows_per_scale, index]));
        }
        if let Some(of_tensor) = &scales.of_tensor {
            multiply_by(line, lines::read_one(of_tensor, at));
        }
    }
}

unsafe fn read_fp4(values: &Matrices, [batch, row, k]: [usize; 3], line: &mut [f32]) {
    let first = values.address_of(batch, row, k / 2) as *const u8;
    let mut index = 0;
    while index < line.len() {
        // SAFETY: the caller of `read` vouches for the pair.
        let pair = usize::from(unsafe { *first.add(index / 2 * values.col_stride) });
        (line[index], line[index + 1]) = (E2M1_VALUES[pair % 16], E2M1_VALUES[pair / 16]);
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

pub(super) fn multiply_by(line: &mut [f32], factor: f32) {
    for value in line {
        *value *= factor;
    }
}

/// # Safety
/// `job` must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run(job: &Decoding) {
    let [batch, rows, cols] = job.shape;
    let counts = [batch, rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)];
    let buffers = repeat_n([0.0; SCALE_BLOCK], threads::worthwhile(batch * rows * cols));
    threads::for_each(counts, buffers, |buffer, [batch, tile_row, tile_col]| {
        let cols = lines::piece(tile_col, SCALE_BLOCK, cols);
        let line = &mut buffer[..cols.len()];
        for row in lines::piece(tile_row, SCALE_BLOCK, rows) {
            // SAFETY: the tile lies within the tensors, and no other task has it.
            unsafe {
                read(&job.factor, [batch, row, cols.start], line);
                lines::write(&job.out, [batch, row, cols.start], line);
            }
        }
    });
}
