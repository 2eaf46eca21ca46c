//! RoPE and appends on the host.

use super::job::{BlockScales, MAX_HEAD_SIZE, Part, RopeJob, Rotation};
use crate::cpu::{element, lines, threads};
use crate::ops::quantize::{block_scale, mx_scale};
use crate::tensor::Matrices;
use crate::{DType, E2M1x2, ScaleRule, bf16, f16};

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(super) unsafe fn run(job: &RopeJob) {
    for part in job.parts.iter().flatten() {
        let threads =
            threads::worthwhile((job.tokens * part.heads()).saturating_mul(4 * part.size()));
        let buffers = (0..threads).map(|_| [[0.0; MAX_HEAD_SIZE]; 2]);
        // A task has one head of all tokens, since two of them may name the same slot.
        threads::for_each([1, 1, part.heads()], buffers, |[line, spare], [.., head]| {
            let (line, spare) = (&mut line[..part.size()], &mut spare[..part.size()]);
            for token in 0..job.tokens {
                // SAFETY: the tensors have this head, and no other task writes it.
                unsafe {
                    lines::read(&part.source.values, [token, head, 0], line);
                    if let Some(norm) = &part.norm {
                        lines::read(&norm.weight, [0; 3], spare);
                        normalize(line, spare, norm.eps, job.norm_offset);
                    }
                    if let Some(rotation) = job.rotation.as_ref().filter(|_| part.rotates) {
                        rotate(rotation, token, line, &mut spare[..rotation.size]);
                    }
                    store(job, part, [token, head], line);
                }
            }
        });
    }
}

fn normalize(line: &mut [f32], weights: &[f32], eps: f32, offset: f32) {
    let squares: f32 = line.iter().map(|value| value * value).sum();
    let scale = (squares / line.len() as f32 + eps).sqrt().recip();
    for (value, weight) in line.iter_mut().zip(weights) {
        *value = *value * scale * (offset + weight);
    }
}

unsafe fn rotate(rotation: &Rotation, token: usize, line: &mut [f32], angles: &mut [f32]) {
    // SAFETY: the caller's token has a position, which is used only if the table has it.
    unsafe {
        match element::read_within(&rotation.positions, [0, token], rotation.table_rows) {
            Some(position) => lines::read(&rotation.table, [0, position, 0], angles),
            None => angles.fill(f32::NAN),
        }
    }
    let (half, start) =
        (rotation.size / 2, if rotation.is_last { line.len() - rotation.size } else { 0 });
    let (step, distance) = if rotation.interleaved { (2, 1) } else { (1, half) };
    for pair in 0..half {
        let (first, cos, sin) = (start + pair * step, angles[pair], angles[half + pair]);
        let (x, y) = (line[first], line[first + distance]);
        (line[first], line[first + distance]) = (x * cos - y * sin, y * cos + x * sin);
    }
}

unsafe fn store(job: &RopeJob, part: &Part, [token, head]: [usize; 2], line: &mut [f32]) {
    let target = &part.target;
    // SAFETY: the caller's head lies within the target, once a slot has been found in the cache.
    unsafe {
        let Some((slots, slot_bytes)) = job.slots.zip(target.slot_bytes) else {
            return lines::write(&target.heads, [token, head, 0], line);
        };
        let Some(slot) = element::read_within(&slots.indices, [0, token], slots.count) else {
            return;
        };
        let (page, offset) = (slot / slots.page_size, slot % slots.page_size);
        let address = target.heads.address_of(page, head, 0) + (offset * slot_bytes) as u64;
        let row = Matrices::rows(address, target.heads.dtype, 0);
        // A cache gets the same bits whether or not RoPE was a call of its own.
        line.iter_mut()
            .for_each(|value| *value = rounded(*value, job.dtype) * target.inverse_scale);
        match target.scales {
            None => lines::write(&row, [0; 3], line),
            Some(scales) => {
                let skipped = page * target.heads.batch_stride + offset * scales.slot_bytes;
                quantize(
                    line,
                    &row,
                    &BlockScales { address: scales.address + skipped as u64, ..scales },
                );
            }
        }
    }
}

fn rounded(value: f32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(value).to_f32(),
        DType::F16 => f16::from_f32(value).to_f32(),
        _ => value,
    }
}

unsafe fn quantize(line: &mut [f32], row: &Matrices, scales: &BlockScales) {
    for (index, block) in line.chunks_exact_mut(scales.block).enumerate() {
        // Magnitudes order as their bits do, with NaN above infinity.
        let amax = block.iter().fold(0, |amax, value| value.abs().to_bits().max(amax));
        let (place, col) =
            (scales.address + (index * scales.dtype.size()) as u64, index * scales.block);
        // SAFETY: the caller's slot has room for these values and scales.
        unsafe {
            let reciprocal = if scales.dtype == DType::F32 {
                let scale = block_scale(f32::from_bits(amax), scales.power_of_two);
                (place as *mut f32).write_unaligned(scale);
                scale.recip()
            } else {
                let scale = mx_scale(amax, row.dtype, ScaleRule::Ceil);
                let (bits, reciprocal) = scale.unwrap_or((u8::MAX, f32::NAN));
                *(place as *mut u8) = bits;
                reciprocal
            };
            block.iter_mut().for_each(|value| *value *= reciprocal);
            if row.dtype != DType::E2M1x2 {
                lines::write(row, [0, 0, col], block);
                continue;
            }
            for (byte, &pair) in (col / 2..).zip(block.as_chunks().0) {
                let codes = if reciprocal.is_nan() { 0 } else { E2M1x2::from_f32(pair).to_bits() };
                *(row.address_of(0, 0, byte) as *mut u8) = codes;
            }
        }
    }
}
