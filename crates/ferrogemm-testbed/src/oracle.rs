//! Expected results from plain float64 loops, which share no code with the library.

use ferrogemm::{Block, DType};

use crate::{Array, Data, Factor, Rng};

/// The multiply-adds that checking one product may take. Larger products are sampled.
const BUDGET: usize = 1 << 28;

/// Significant bits, the smallest normal exponent and the largest value.
fn format(dtype: DType) -> Option<(i32, i32, f64)> {
    match dtype {
        DType::E4M3 => Some((4, -6, 448.0)),
        DType::BF16 => Some((8, -126, 255.0 * power_of_two(120))),
        DType::F16 => Some((11, -14, 65504.0)),
        DType::F32 => Some((24, -126, f32::MAX.into())),
        _ => None,
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The distance between the values of `dtype` around a finite `value`.
fn spacing(value: f64, dtype: DType) -> f64 {
    let exponent = (value.abs().to_bits() >> 52) as i32 - 1023;
    format(dtype).map_or(1.0, |(bits, least, _)| power_of_two(exponent.max(least) + 1 - bits))
}

/// The nearest value of `dtype`, ties to even. E4M3 saturates, and the others overflow.
pub fn round(value: f64, dtype: DType) -> f64 {
    let step = spacing(value, dtype);
    let rounded = (value / step).round_ties_even() * step;
    match format(dtype) {
        Some((.., largest)) if dtype == DType::E4M3 => rounded.clamp(-largest, largest),
        Some((.., largest)) if rounded.abs() > largest => rounded * f64::INFINITY,
        _ => rounded,
    }
}

pub fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}

/// A product's expected outputs: all of them, or a sample that includes the corners.
pub struct Expected {
    input: DType,
    shape: [usize; 3],
    /// Flat index, exact value, and the sum of the magnitudes of its terms.
    outputs: Vec<(usize, f64, f64)>,
}

impl Expected {
    /// `alpha * a @ b.T + addend(position)`, for factors that both have K last.
    pub fn product(a: &Factor, b: &Factor, alpha: f64, addend: impl Fn([usize; 3]) -> f64) -> Self {
        Self::of_dyn(a, b, alpha, &addend)
    }

    fn of_dyn(a: &Factor, b: &Factor, alpha: f64, addend: &dyn Fn([usize; 3]) -> f64) -> Self {
        let (a, b) = (a.scaled(), b.scaled());
        let ([batch, m, k], [_, n, _]) = (a.extents(), b.extents());
        let count = batch * m * n;
        let indices: Vec<_> = if count * k <= BUDGET {
            (0..count).collect()
        } else {
            let mut rng = Rng::with_seed(0);
            let sample = (0..BUDGET / 16 / k).map(|_| rng.usize(..count));
            sample.chain([0, n - 1, count - n, count - 1]).collect()
        };
        let output = |index: usize| {
            let position @ [batch, row, col] = [index / n / m, index / n % m, index % n];
            let (left, right) = (a.row(batch, row), b.row(batch, col));
            let (mut sum, mut magnitude) = (0.0, 0.0);
            for at in 0..k {
                let term = left[at] * right[at];
                sum += term;
                magnitude += term.abs();
            }
            (index, alpha * sum + addend(position), alpha.abs() * magnitude)
        };
        let outputs = indices.into_iter().map(output).collect();
        Self { input: a.dtype, shape: [batch, m, n], outputs }
    }

    /// Demands equal values for exact data, and the bounds of docs/numerics.md otherwise.
    #[track_caller]
    pub fn check(&self, found: &Array, data: Data) {
        assert_eq!(found.extents(), self.shape);
        let dtype = found.dtype;
        let is_wrong = |&&(index, exact, magnitude): &&(usize, f64, f64)| {
            let value = found.values[index];
            let bound = (-5.9_f64).exp2() * magnitude + spacing(exact, dtype);
            match data {
                Data::Exact => value != round(exact, dtype),
                Data::Gaussian => value.is_nan() || (value - exact).abs() > bound,
            }
        };
        let mut wrong = self.outputs.iter().filter(is_wrong);
        if let Some(&(index, exact, _)) = wrong.next() {
            let (value, at) = (found.values[index], found.position(index));
            let (count, last) = wrong.fold((1, index), |(count, _), next| (count + 1, next.0));
            let (checked, last) = (self.outputs.len(), found.position(last));
            panic!("{value} at {at:?} should be {exact}; {count} of {checked} differ, to {last:?}");
        }
        assert!(!found.values.iter().any(|value| value.is_nan()), "an unsampled output is NaN");
        if data == Data::Gaussian {
            let (mut error, mut signal) = (0.0, 0.0);
            for &(index, exact, _) in &self.outputs {
                error += (found.values[index] - exact).powi(2);
                signal += exact * exact;
            }
            let limit = match (self.input, dtype) {
                (_, DType::BF16) => 2e-3,
                (_, DType::F16) => 4e-4,
                (DType::E4M3, _) => 3e-4,
                _ => 5e-5,
            };
            let relative = (error / signal).sqrt();
            assert!(relative <= limit, "the relative L2 error {relative:.2e} exceeds {limit:.0e}");
        }
    }
}

/// What `Quantize` must give. Float64 holds enough bits that rounding its quotients and products
/// to FP32 equals computing them in FP32.
pub fn quantize(x: &Array, block: Block, power_of_two_scales: bool) -> Factor {
    let [_, rows, cols] = x.extents();
    let (height, width, across) = match block {
        Block::PerToken => (1, 128, cols.div_ceil(128)),
        Block::PerChannel => (128, 1, cols),
        Block::PerBlock => (128, 128, cols.div_ceil(128)),
        Block::PerRow => (1, usize::MAX, 1),
        other => panic!("no oracle for {other:?}"),
    };
    let down = rows.div_ceil(height);
    let block_of = |index| {
        let [batch, row, col] = x.position(index);
        (batch * down + row / height) * across + col / width
    };
    let scale_shape = [&x.shape[..x.shape.len() - 2], &[down, across]].concat();
    let mut amax = Array::filled(DType::F32, &scale_shape, 1e-4).values;
    for (index, value) in x.values.iter().enumerate() {
        let amax = &mut amax[block_of(index)];
        *amax = amax.max(if value.is_nan() { f64::INFINITY } else { value.abs() });
    }
    let single = |value| round(value, DType::F32);
    let scales = Array::from_fn(DType::F32, &scale_shape, |index| match amax[index] / 448.0 {
        f64::INFINITY => f64::NAN,
        scale if power_of_two_scales => power_of_two(single(scale).log2().ceil() as i32),
        scale => scale,
    });
    let values = Array::from_fn(DType::E4M3, &x.shape, |index| {
        single(x.values[index] * single(1.0 / scales.values[block_of(index)]))
    });
    Factor { values, scales: Some(scales) }
}

/// What `Dequantize` must give.
pub fn dequantize(factor: &Factor, dtype: DType) -> Array {
    let scaled = factor.scaled();
    Array::from_fn(dtype, &scaled.shape, |index| round(scaled.values[index], DType::F32))
}

/// What attention gives one query.
pub struct Attended {
    pub exact: Vec<f64>,
    /// With the weights and the result, and nothing else, rounded to 16 bits.
    pub rounded: Vec<f64>,
    pub log_sum_exp: f64,
}

impl Attended {
    /// Each of the `values` has a score and `size` elements. A `sink` of -inf is none.
    pub fn new(scores: &[f64], sink: f64, values: &[&[f64]], size: usize, dtype: DType) -> Self {
        let largest = scores.iter().copied().fold(sink.max(f64::MIN), f64::max);
        let weight_of = |score: &f64| (score - largest).exp();
        let sum = scores.iter().map(weight_of).sum::<f64>() + weight_of(&sink);
        let (mut exact, mut rounded) = (vec![0.0; size], vec![0.0; size]);
        for (weight, value) in scores.iter().map(weight_of).zip(values) {
            for (totals, weight) in [(&mut exact, weight), (&mut rounded, round(weight, dtype))] {
                let share = weight / sum;
                totals.iter_mut().zip(*value).for_each(|(total, value)| *total += share * value);
            }
        }
        rounded.iter_mut().for_each(|total| *total = round(*total, dtype));
        Self { exact, rounded, log_sum_exp: largest + sum.ln() }
    }
}
