//! Operands of every format, as plain numbers and on a device.

use ferrogemm::DType::{self, BF16, E4M3, E5M2, E8M0, F16, F32, I4x2, I32, U8};
use ferrogemm::{Operand, Stream};

use crate::{Array, Data, Factor, Layout, Placed, Rng};

const FP4_MAGNITUDES: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const USUAL_ZERO_POINT: f64 = 8.0;

/// The types of values and scales, and a block's rows and K. I32 scales are packed, and E4M3 scales
/// come with one for the whole tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub values: DType,
    pub scales: Option<(DType, [usize; 2])>,
    pub has_zero_points: bool,
}

impl Format {
    pub const BF16: Self = Self { values: BF16, scales: None, has_zero_points: false };
    pub const F16: Self = Self { values: F16, ..Self::BF16 };
    pub const TOKEN_FP8: Self = Self::new(E4M3, F32, [1, 128]);
    pub const MXFP8: Self = Self::new(E4M3, E8M0, [1, 32]);
    pub const MXFP8_E5M2: Self = Self::new(E5M2, E8M0, [1, 32]);
    pub const MXFP4: Self = Self::new(U8, E8M0, [1, 32]);
    pub const NVFP4: Self = Self::new(U8, E4M3, [1, 16]);

    pub const fn new(values: DType, scales: DType, block: [usize; 2]) -> Self {
        Self { values, scales: Some((scales, block)), has_zero_points: false }
    }

    pub const fn int4(scales: DType, group: usize, has_zero_points: bool) -> Self {
        Self { has_zero_points, ..Self::new(I4x2, scales, [1, group]) }
    }

    /// What the library must be told, since bytes alone are FP4.
    pub fn stated(self) -> Option<ferrogemm::Format> {
        let (scales, block) = self.scales.filter(|_| self.values == I4x2)?;
        let format = ferrogemm::Format::new(I4x2, scales, block).unwrap();
        Some(if self.has_zero_points { format.with_zero_points().unwrap() } else { format })
    }
}

/// A factor `[rows, K]` or `[batch, rows, K]`.
#[derive(Clone, Debug)]
pub struct Coded {
    pub format: Format,
    /// One for each index of K, even for FP4. INT4 has its codes here.
    pub values: Array,
    /// Never packed.
    pub scales: Option<Array>,
    pub tensor_scale: Option<Array>,
    pub zero_points: Option<Array>,
}

impl Coded {
    /// Values and scales whose products every device sums without rounding.
    pub fn random(format: Format, shape: &[usize], rng: &mut Rng) -> Self {
        let values = match format.values {
            U8 => Array::from_fn(F32, shape, |_| fp4_value(rng.u8(..16))),
            I4x2 => Array::from_fn(F32, shape, |_| rng.u8(..16).into()),
            dtype => Array { dtype, ..Array::random(F32, shape, Data::Exact, rng) },
        };
        let (batch, &[rows, k]) = shape.split_last_chunk().unwrap();
        let scales = format.scales.map(|(dtype, [height, width])| {
            let shape = [batch, &[rows.div_ceil(height), k.div_ceil(width)]].concat();
            Array::from_fn(F32, &shape, |_| match dtype {
                F32 | E4M3 | BF16 | F16 => [0.5, 1.0, 1.5, -2.0][rng.usize(..4)],
                // Kernels treat scales above one apart, and most stages should have none.
                _ if rng.u16(..300) == 0 => 2.0,
                _ => 2_f64.powi(rng.i32(-2..=0)),
            })
        });
        let is_nv = matches!(format.scales, Some((E4M3, _)));
        let tensor_scale = is_nv.then(|| Array::from_fn(F32, batch, |at| 0.25 * (at + 3) as f64));
        let blocks = scales.as_ref().filter(|_| format.has_zero_points);
        let zero_points =
            blocks.map(|like| Array::from_fn(U8, &like.shape, |_| rng.u8(..=16).into()));
        Self { format, values, scales, tensor_scale, zero_points }
    }

    /// Each value times its scales, unrounded.
    pub fn numbers(&self) -> Factor {
        let mut values = Array { dtype: F32, ..self.values.clone() };
        if let Some((scales, (_, [height, width]))) = self.scales.as_ref().zip(self.format.scales) {
            for (index, value) in values.values.iter_mut().enumerate() {
                let [batch, row, k] = self.values.position(index);
                if self.format.values == I4x2 {
                    let stored = |bytes: &Array| bytes.row(batch, row)[k / width];
                    *value -= self.zero_points.as_ref().map_or(USUAL_ZERO_POINT, stored);
                }
                *value *= scales.row(batch, row / height)[k / width];
                *value *= self.tensor_scale.as_ref().map_or(1.0, |scale| scale.values[batch]);
            }
        }
        Factor { values, scales: None }
    }

    /// In the layouts of the values, and of the scales and zero points.
    pub fn place(&self, stream: &Stream, [layout, scale_layout]: [Layout; 2]) -> PlacedCoded {
        let values = match self.format.values {
            U8 => packed(&self.values, U8, 2, |value| fp4_code(value).into()),
            I4x2 => packed(&self.values, U8, 2, |code| code as u32),
            _ => self.values.clone(),
        };
        let scales =
            self.scales.as_ref().zip(self.format.scales).map(|(scales, (dtype, _))| match dtype {
                I32 => packed(scales, I32, 4, |scale| e8m0_code(scale).into()),
                _ => Array { dtype, ..scales.clone() },
            });
        PlacedCoded {
            format: self.format,
            values: Placed::input(stream, &values, layout),
            scales: scales.map(|scales| Placed::input(stream, &scales, scale_layout)),
            zero_points: self
                .zero_points
                .as_ref()
                .map(|bytes| Placed::input(stream, bytes, scale_layout)),
            tensor_scale: self
                .tensor_scale
                .as_ref()
                .map(|scale| Placed::input(stream, scale, Layout::SPACED)),
        }
    }
}

fn fp4_value(code: u8) -> f64 {
    FP4_MAGNITUDES[usize::from(code % 8)] * if code < 8 { 1.0 } else { -1.0 }
}

fn fp4_code(value: f64) -> u8 {
    (0..16).find(|&code| fp4_value(code).to_bits() == value.to_bits()).unwrap()
}

pub(crate) fn e8m0_code(scale: f64) -> u8 {
    if scale.is_nan() { u8::MAX } else { (scale.log2() + 127.0) as u8 }
}

/// `count` codes of each row to an element, the first in the lowest bits. Spare bits are ones.
fn packed(array: &Array, dtype: DType, count: usize, code: impl Fn(f64) -> u32) -> Array {
    let (outer, &[len]) = array.shape.split_last_chunk().unwrap();
    let bits = 8 * dtype.size() / count;
    let element = |group: &[f64]| {
        let word = group.iter().rev().fold(u32::MAX, |word, &value| word << bits | code(value));
        if dtype == U8 { f64::from(word as u8) } else { f64::from(word as i32) }
    };
    let values = array.values.chunks(len.max(1)).flat_map(|row| row.chunks(count).map(element));
    Array { dtype, shape: [outer, &[len.div_ceil(count)]].concat(), values: values.collect() }
}

pub struct PlacedCoded {
    format: Format,
    pub values: Placed,
    pub scales: Option<Placed>,
    pub zero_points: Option<Placed>,
    tensor_scale: Option<Placed>,
}

impl PlacedCoded {
    pub fn operand(&self) -> Operand<'_> {
        let values = self.values.tensor();
        let operand = match self.scales.as_ref().zip(self.format.scales) {
            Some((words, (I32, [_, block]))) => {
                Operand::scaled(values, words.tensor()).scale_block(block)
            }
            Some((scales, _)) => Operand::scaled(values, scales.tensor()),
            None => values.into(),
        };
        let operand =
            self.zero_points.as_ref().map_or(operand, |bytes| operand.zero_points(bytes.tensor()));
        let operand = self.format.stated().map_or(operand, |format| operand.with_format(format));
        self.tensor_scale.as_ref().map_or(operand, |scale| operand.tensor_scale(scale.tensor()))
    }
}
