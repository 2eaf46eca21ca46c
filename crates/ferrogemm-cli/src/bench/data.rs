//! Seeded random inputs, and the float64 check of a result.

use std::f32::consts::TAU;

use fastrand::Rng;
use ferrogemm::{DType, E4M3, Element, Error, bf16};

use crate::Result;
use crate::case::{Case, Factor};

/// Values along K that share a scale.
const SCALE_BLOCK: usize = 128;
/// Spreads Gaussian values over E4M3's range, as quantizing blocks of 128 does.
const FP8_DEVIATION: f32 = 160.0;
const SAMPLES: usize = 256;

pub trait Number: Element + Into<f32> {
    fn rounded(value: f32) -> Self;
}

impl Number for E4M3 {
    fn rounded(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Number for bf16 {
    fn rounded(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Number for f32 {
    fn rounded(value: f32) -> Self {
        value
    }
}

fn widen(value: impl Number) -> f64 {
    f64::from(value.into())
}

fn matrix<T: Element>([rows, cols]: [usize; 2], next: impl FnMut() -> T) -> Result<Vec<T>> {
    let (len, mut values) = (rows.saturating_mul(cols), Vec::new());
    let bytes = len.saturating_mul(size_of::<T>());
    values.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes })?;
    values.resize_with(len, next);
    Ok(values)
}

/// Draws from a table, since a logarithm for each weight would outlast the timing itself.
fn gaussian<T: Number>(shape: [usize; 2], deviation: f32, random: &mut Rng) -> Result<Vec<T>> {
    let table: [T; 4096] = std::array::from_fn(|_| {
        let radius = (-2.0 * (1.0 - random.f32()).ln()).sqrt();
        T::rounded(deviation * radius * (TAU * random.f32()).cos())
    });
    matrix(shape, || table[random.usize(..) % table.len()])
}

pub struct HostFactor<In> {
    pub values: Vec<In>,
    /// Empty unless the values are FP8.
    pub scales: Vec<f32>,
    sizes: Factor,
}

impl<In: Number> HostFactor<In> {
    fn random(sizes: Factor, random: &mut Rng) -> Result<Self> {
        let deviation = if sizes.block.is_some() { FP8_DEVIATION } else { 1.0 };
        let values = gaussian(sizes.shape, deviation, random)?;
        let scale_shape = sizes.scale_shape().unwrap_or_default();
        let scales = matrix(scale_shape, || (0.5 + random.f32()) / deviation)?;
        Ok(Self { values, scales, sizes })
    }

    /// One row's values times their scales.
    fn row(&self, row: usize) -> impl Iterator<Item = f64> {
        let [rows, k] = self.sizes.shape;
        let scales = self.sizes.scale_shape().map(|[scale_rows, scale_cols]| {
            &self.scales[if scale_rows == rows { row } else { row / SCALE_BLOCK } * scale_cols..]
        });
        self.values[row * k..][..k].iter().enumerate().map(move |(index, &value)| {
            widen(value) * scales.map_or(1.0, |scales| f64::from(scales[index / SCALE_BLOCK]))
        })
    }
}

pub struct Inputs<In, Out> {
    pub factors: [HostFactor<In>; 2],
    /// What the output holds before the call. It is random, so that an unwritten element shows.
    pub initial: Vec<Out>,
    case: Case,
}

impl<In: Number, Out: Number> Inputs<In, Out> {
    pub fn random(case: Case) -> Result<Self> {
        let (random, [a, b]) = (&mut Rng::with_seed(1), case.factors());
        let initial = gaussian(case.out_shape(), (case.shape.k as f32).sqrt(), random)?;
        let factors = [HostFactor::random(a, random)?, HostFactor::random(b, random)?];
        Ok(Self { factors, initial, case })
    }

    /// The relative L2 error of the output's corners and of random elements, if it is tolerable.
    pub fn verify(&self, out: &[Out]) -> Result<f64> {
        let ([m, n], [a, b]) = (self.case.out_shape(), &self.factors);
        let mut random = Rng::with_seed(2);
        let corners = [(0, 0), (0, n - 1), (m - 1, 0), (m - 1, n - 1)];
        let others = std::iter::repeat_with(|| (random.usize(..m), random.usize(..n)));
        let (mut error_squares, mut result_squares, mut term_squares) = (0.0, 0.0, 0.0);
        for (row, col) in corners.into_iter().chain(others).take(SAMPLES) {
            let addend = self.case.op.accumulates().then(|| widen(self.initial[row * n + col]));
            let mut expected = 0.0;
            for term in a.row(row).zip(b.row(col)).map(|(a, b)| a * b).chain(addend) {
                expected += term;
                term_squares += term * term;
            }
            error_squares += (widen(out[row * n + col]) - expected).powi(2);
            result_squares += expected * expected;
        }
        // With very few outputs, cancellation can leave a result far smaller than its terms.
        let error =
            (error_squares / result_squares.max(term_squares).max(f64::MIN_POSITIVE)).sqrt();
        // The tensor cores' share, and at most half a unit of BF16's last place.
        let tolerance = 1e-3 + if Out::DTYPE == DType::BF16 { 1.0 / 256.0 } else { 0.0 };
        if error <= tolerance {
            return Ok(error);
        }
        Err(format!("wrong result: relative error {error:.1e}, over {tolerance:.1e}").into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::Op;

    #[test]
    fn the_check_passes_the_right_result_and_no_other() {
        let inputs = Inputs::<E4M3, f32>::random(Case::new(Op::Wgrad, [3, 5, 200])).unwrap();
        let [a, b] = &inputs.factors;
        let product = |index: usize| a.row(index / 5).zip(b.row(index % 5)).map(|(a, b)| a * b);
        let right: Vec<_> = (0..15)
            .map(|index| product(index).sum::<f64>() as f32 + inputs.initial[index])
            .collect();
        assert!(inputs.verify(&right).unwrap() < 1e-6);

        let one_percent_off = right.iter().map(|value| value * 1.01).collect();
        let with_nan = [&right[..14], &[f32::NAN]].concat();
        for wrong in [one_percent_off, with_nan, inputs.initial.clone()] {
            assert!(inputs.verify(&wrong).is_err());
        }
    }
}
