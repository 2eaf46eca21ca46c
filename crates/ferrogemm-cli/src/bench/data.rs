//! Seeded random inputs, and the float64 check of a result.

use std::f32::consts::TAU;
use std::ops::Range;

use fastrand::Rng;
use ferrogemm::internals::{Input, Output, Part, ProductCase, decode, encode};
use ferrogemm::{DType, Error};

use crate::Result;

const SAMPLES: usize = 256;
/// Elements to draw from, since a logarithm for each weight would outlast the timing itself.
const TABLE_LEN: usize = 4096;
/// What `decode` has taken from each code of INT4.
const DECODED_ZERO_POINT: f32 = 8.0;

/// Spreads Gaussian values over the element's range, as quantizing does.
fn deviation(input: Input) -> f32 {
    match input {
        Input::Plain(_) => 1.0,
        Input::Scaled(format) if format.element().values_per_element() > 1 => 2.5,
        Input::Scaled(_) => 160.0,
    }
}

fn gaussian(random: &mut Rng) -> f32 {
    (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos()
}

/// Row-major elements.
pub struct HostTensor {
    pub layout: Output,
    pub bytes: Vec<u8>,
}

impl HostTensor {
    fn random(layout: Output, random: &mut Rng, number: impl Fn(&mut Rng) -> f32) -> Result<Self> {
        let (dtype, size) = (layout.dtype, layout.dtype.size());
        let numbers =
            Vec::from_iter((0..TABLE_LEN * dtype.values_per_element()).map(|_| number(random)));
        let (table, mut bytes) = (encode(dtype, &numbers), Vec::new());
        let len = layout.shape.iter().fold(size, |len, &axis| len.saturating_mul(axis));
        bytes.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes: len })?;
        while bytes.len() < len {
            bytes.extend(&table[random.usize(..) % TABLE_LEN * size..][..size]);
        }
        Ok(Self { layout, bytes })
    }

    /// The numbers of these elements.
    fn numbers(&self, Range { start, end }: Range<usize>) -> Vec<f32> {
        let size = self.layout.dtype.size();
        decode(self.layout.dtype, &self.bytes[start * size..end * size])
    }

    /// One row of one matrix.
    fn row(&self, matrix: usize, row: usize) -> Vec<f32> {
        let &[rows, cols] = self.layout.shape.last_chunk().expect("it holds matrices");
        let start = (matrix * rows + row) * cols;
        self.numbers(start..start + cols)
    }
}

pub struct Inputs {
    pub case: ProductCase,
    pub parts: Vec<(Part, HostTensor)>,
    /// What the output holds before the call. It is random, so that an unwritten element shows.
    pub initial: HostTensor,
    offsets: Vec<i32>,
}

impl Inputs {
    pub fn random(case: ProductCase) -> Result<Self> {
        let (random, layouts) = (&mut Rng::with_seed(1), case.inputs()?);
        let spread = (case.shape[2] as f32).sqrt();
        let initial =
            HostTensor::random(case.output(), random, |random| spread * gaussian(random))?;
        let (offsets, mut parts) = (case.offsets(), Vec::new());
        for (part, layout) in layouts {
            let deviation = |side: usize| deviation(case.kind.inputs[side]);
            let tensor = match part {
                Part::Values(side) => {
                    HostTensor::random(layout, random, |random| deviation(side) * gaussian(random))?
                }
                Part::Scales(side) => HostTensor::random(layout, random, |random| {
                    (0.5 + random.f32()) / deviation(side)
                })?,
                Part::ZeroPoints(_) => HostTensor::random(layout, random, |random| {
                    DECODED_ZERO_POINT + gaussian(random)
                })?,
                Part::Offsets => HostTensor {
                    layout,
                    bytes: offsets.iter().flat_map(|offset| offset.to_le_bytes()).collect(),
                },
            };
            parts.push((part, tensor));
        }
        Ok(Self { case, parts, initial, offsets })
    }

    /// One row of the activations (0) or the weights (1), times its scales.
    fn row(&self, side: usize, matrix: usize, row: usize) -> impl Iterator<Item = f64> {
        let part =
            |part| &self.parts.iter().find(|input| input.0 == part).expect("it is an input").1;
        let mut numbers = part(Part::Values(side)).row(matrix, row);
        if let Input::Scaled(format) = self.case.kind.inputs[side] {
            let [height, width] = format.block();
            let scales = part(Part::Scales(side)).row(matrix, row / height);
            let zero_points =
                format.has_zero_points().then(|| part(Part::ZeroPoints(side)).row(matrix, row));
            for (k, number) in numbers.iter_mut().enumerate() {
                *number +=
                    zero_points.as_ref().map_or(0.0, |own| DECODED_ZERO_POINT - own[k / width]);
                *number *= scales[k / width];
            }
            // A product rounds INT4 under activations of its scales' type.
            if self.case.kind.inputs[0] == Input::Plain(format.scale()) {
                numbers = decode(format.scale(), &encode(format.scale(), &numbers));
            }
        }
        numbers.into_iter().map(f64::from)
    }

    /// All that one element of the output is the sum of.
    fn terms(&self, index: usize) -> impl Iterator<Item = f64> {
        let ([m, n, k], accumulates) = (self.case.whole_shape(), self.case.kind.accumulates);
        let (matrix, row, col) = (index / (m * n), index / n % m, index % n);
        let (expert, depth) = match self.case.groups {
            None => (0, 0..k),
            Some(_) if accumulates => {
                (0, self.offsets[matrix] as usize..self.offsets[matrix + 1] as usize)
            }
            Some(_) => (self.offsets.partition_point(|&start| start as usize <= row) - 1, 0..k),
        };
        let products = self.row(0, 0, row).zip(self.row(1, expert, col)).map(|(a, b)| a * b);
        let addend = accumulates.then(|| self.initial.numbers(index..index + 1)[0].into());
        products.take(depth.end).skip(depth.start).chain(addend)
    }

    /// The relative L2 error of the output's corners and of random elements, if it is tolerable.
    pub fn verify(&self, out: &[f32]) -> Result<f64> {
        let (n, len, mut random) = (self.case.shape[1], out.len(), Rng::with_seed(2));
        let others = std::iter::repeat_with(|| random.usize(..len));
        let (mut error_squares, mut result_squares, mut term_squares) = (0.0, 0.0, 0.0);
        for index in [0, n - 1, len - n, len - 1].into_iter().chain(others).take(SAMPLES) {
            let mut expected = 0.0;
            for term in self.terms(index) {
                expected += term;
                term_squares += term * term;
            }
            error_squares += (f64::from(out[index]) - expected).powi(2);
            result_squares += expected * expected;
        }
        // With very few outputs, cancellation can leave a result far smaller than its terms.
        let error =
            (error_squares / result_squares.max(term_squares).max(f64::MIN_POSITIVE)).sqrt();
        // The tensor cores' share, and at most half a unit of the output's last place.
        let tolerance = 1e-3
            + match self.case.kind.output() {
                DType::BF16 => 1.0 / 256.0,
                DType::F16 => 1.0 / 2048.0,
                _ => 0.0,
            };
        if error <= tolerance {
            return Ok(error);
        }
        Err(format!("wrong result: relative error {error:.1e}, over {tolerance:.1e}").into())
    }
}

#[cfg(test)]
mod tests {
    use ferrogemm::internals::ProductKind;

    use super::*;

    #[test]
    fn the_check_passes_the_right_result_and_no_other() {
        let case = ProductCase { kind: ProductKind::WGRAD, shape: [3, 5, 200], groups: None };
        let inputs = Inputs::random(case).unwrap();
        let initial = inputs.initial.numbers(0..15);
        let product = |index: usize| {
            inputs.row(0, 0, index / 5).zip(inputs.row(1, 0, index % 5)).map(|(a, b)| a * b)
        };
        let right: Vec<_> =
            (0..15).map(|index| product(index).sum::<f64>() as f32 + initial[index]).collect();
        assert!(inputs.verify(&right).unwrap() < 1e-6);

        let one_percent_off = right.iter().map(|value| value * 1.01).collect();
        let with_nan = [&right[..14], &[f32::NAN]].concat();
        for wrong in [one_percent_off, with_nan, initial] {
            assert!(inputs.verify(&wrong).is_err());
        }
    }
}
