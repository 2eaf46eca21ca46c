//! INT4 on the host. `kernels/quantize/int4.cuh` has the same arithmetic.

use super::scale_range;
use crate::cpu::{factor, lines};
use crate::format::{INT4_LARGEST, INT4_MIDDLE};
use crate::ops::quantize::Quantization;

/// # Safety
/// `job` must describe host memory, with outputs that nothing else uses.
pub(crate) unsafe fn quantize(job: &Quantization) {
    // SAFETY: each group lies within the tensors, and is visited once.
    unsafe { job.for_each_run(|at, group| quantize_group(job, at, group)) }
}

unsafe fn quantize_group(job: &Quantization, [batch, row, col]: [usize; 3], group: &[f32]) {
    let (scale, zero_point) = scale_and_zero_point(job, group);
    let code = |value: f32| match scale.is_nan() {
        true => zero_point,
        false => nearest_code(value / scale, zero_point),
    };
    let index = col / job.format.block()[1];
    // SAFETY: the caller's group lies within the tensors.
    unsafe {
        lines::write(&job.scales, [batch, row, index], &[scale]);
        if let Some(bytes) = job.zero_points {
            *(bytes.address_of(batch, row, index) as *mut u8) = zero_point;
        }
        for (index, pair) in (col / 2..).zip(group.chunks_exact(2)) {
            *(job.values.address_of(batch, row, index) as *mut u8) =
                code(pair[0]) | code(pair[1]) << 4;
        }
    }
}

/// The codes span a range that has zero in it: in its middle, unless there are zero points.
fn scale_and_zero_point(job: &Quantization, group: &[f32]) -> (f32, u8) {
    if !group.iter().all(|value| value.is_finite()) {
        return (f32::NAN, INT4_MIDDLE);
    }
    let reach = |sign: f32| group.iter().fold(0.0, |reach, value| (sign * value).max(reach));
    let (below, above, is_symmetric) = (reach(-1.0), reach(1.0), job.zero_points.is_none());
    // The whole range could overflow.
    let half_range = if is_symmetric { below.max(above) } else { below * 0.5 + above * 0.5 };
    let [least, most] = scale_range(job.format.scale());
    let step = (half_range / (f32::from(INT4_LARGEST) / 2.0)).clamp(least, most);
    let scale = factor::rounded(step, job.format.scale());
    (scale, if is_symmetric { INT4_MIDDLE } else { nearest_code(below / scale, 0) })
}

fn nearest_code(steps: f32, zero_point: u8) -> u8 {
    (steps.round_ties_even() + f32::from(zero_point)).clamp(0.0, INT4_LARGEST.into()) as u8
}
