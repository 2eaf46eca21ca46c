//! The MX formats and NVFP4 on the host. `kernels/common/microscale.cuh` has the same arithmetic.

use crate::cpu::lines;
use crate::dtype::F32_FRACTION_BITS;
use crate::ops::quantize::{Quantization, SMALLEST_AMAX};
use crate::{DType, E2M1x2, E4M3, E8M0, ScaleRule};

const INFINITE: u32 = f32::INFINITY.to_bits();

/// The bits of a block's scale, and what its values are multiplied by. `None` spoils the block.
type Scale = Option<(u8, f32)>;

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(crate) unsafe fn quantize(job: &Quantization) {
    // SAFETY: each block lies within the tensors, and is visited once.
    unsafe { job.for_each_run(|at, block| quantize_block(job, at, block)) }
}

unsafe fn quantize_block(
    job: &Quantization,
    at @ [batch, row, col]: [usize; 3],
    block: &mut [f32],
) {
    // Magnitudes order as their bits do, with NaN above infinity.
    let least = job.word_order.map_or(0, |_| SMALLEST_AMAX.to_bits());
    let amax = block.iter().fold(least, |amax, value| value.abs().to_bits().max(amax));
    // SAFETY: the caller's block lies within the tensors.
    unsafe {
        let (scale, not_a_number) = if job.format.scale() == DType::E4M3 {
            let of_tensor = job.tensor_scale.map_or(1.0, |scale| lines::read_one(&scale, at));
            (nv_scale(amax, of_tensor), E4M3::NAN.to_bits())
        } else {
            (mx_scale(amax, job.values.dtype, job.rule), u8::MAX)
        };
        let (bits, reciprocal) = scale.unwrap_or((not_a_number, f32::NAN));
        *(scale_address(job, at) as *mut u8) = bits;
        block.iter_mut().for_each(|value| *value *= reciprocal);
        if job.values.dtype != DType::E2M1x2 {
            return lines::write(&job.values, at, block);
        }
        for (index, pair) in (col / 2..).zip(block.chunks_exact(2)) {
            let codes = E2M1x2::from_f32([pair[0], pair[1]]).to_bits();
            *(job.values.address_of(batch, row, index) as *mut u8) = scale.map_or(0, |_| codes);
        }
    }
}

fn scale_address(job: &Quantization, [batch, row, col]: [usize; 3]) -> u64 {
    let block = job.format.block()[1];
    match job.word_order {
        Some(order) => order.address_of(&job.scales, row, (batch * job.shape[2] + col) / block),
        None => job.scales.address_of(batch, row, col / block),
    }
}

pub(crate) fn mx_scale(amax: u32, values: DType, rule: ScaleRule) -> Scale {
    let largest = match values {
        DType::E4M3 => 448.0,
        DType::E5M2 => 57344.0,
        _ => E2M1x2::LARGEST,
    };
    let split = |bits: u32| (bits >> F32_FRACTION_BITS, bits % (1 << F32_FRACTION_BITS));
    let ((exponent, fraction), (top_exponent, top_fraction)) =
        (split(amax), split(largest.to_bits()));
    let saturates = rule == ScaleRule::Ceil && fraction > top_fraction;
    let bits = (exponent + u32::from(saturates) + 127).saturating_sub(top_exponent) as u8;
    (amax < INFINITE).then(|| (bits, E8M0::from_bits(254 - bits).to_f32()))
}

fn nv_scale(amax: u32, of_tensor: f32) -> Scale {
    let smallest = E4M3::from_bits(1).to_f32();
    let scale = E4M3::from_f32((f32::from_bits(amax) / E2M1x2::LARGEST / of_tensor).max(smallest));
    let reciprocal = 1.0 / (scale.to_f32() * of_tensor);
    (amax < INFINITE && reciprocal.is_finite()).then_some((scale.to_bits(), reciprocal))
}
