//! Tensors as plain numbers, and seeded ways to fill them.

use ferrogemm::DType;

use crate::Rng;
use crate::oracle::round;

/// Row-major values that `dtype` holds exactly.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

/// What fills a test's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Small integers and power-of-two scales, whose products every device sums without rounding.
    Exact,
    Gaussian,
}

impl Array {
    /// Rounds `value(index)` for each flat index.
    pub fn from_fn(dtype: DType, shape: &[usize], mut value: impl FnMut(usize) -> f64) -> Self {
        Self::from_dyn(dtype, shape, &mut value)
    }

    fn from_dyn(dtype: DType, shape: &[usize], value: &mut dyn FnMut(usize) -> f64) -> Self {
        let values = (0..shape.iter().product()).map(|index| round(value(index), dtype)).collect();
        Self { dtype, shape: shape.to_vec(), values }
    }

    pub fn filled(dtype: DType, shape: &[usize], value: f64) -> Self {
        Self::from_fn(dtype, shape, |_| value)
    }

    pub fn random(dtype: DType, shape: &[usize], data: Data, rng: &mut Rng) -> Self {
        Self::from_fn(dtype, shape, |_| match data {
            Data::Exact => rng.i8(-3..=3).into(),
            Data::Gaussian => {
                (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos()
            }
        })
    }

    /// Batch, rows and columns, with ones for the axes that the array lacks.
    pub fn extents(&self) -> [usize; 3] {
        let mut extents = [1; 3];
        extents[3 - self.shape.len()..].copy_from_slice(&self.shape);
        extents
    }

    /// The batch, row and column of a flat index.
    pub fn position(&self, index: usize) -> [usize; 3] {
        let [_, rows, cols] = self.extents();
        [index / cols / rows, index / cols % rows, index % cols]
    }

    /// One row. An array without a batch serves every batch.
    pub fn row(&self, batch: usize, row: usize) -> &[f64] {
        let [batches, rows, cols] = self.extents();
        &self.values[(if batches == 1 { row } else { batch * rows + row }) * cols..][..cols]
    }

    /// Demands equal values, and NaN in the same places.
    #[track_caller]
    pub fn assert_equals(&self, expected: &Self) {
        assert_eq!((self.dtype, &self.shape), (expected.dtype, &expected.shape));
        let differs = |&index: &usize| {
            let (found, expected) = (self.values[index], expected.values[index]);
            found != expected && !(found.is_nan() && expected.is_nan())
        };
        let mut wrong = (0..self.values.len()).filter(differs);
        if let Some(first) = wrong.next() {
            let (found, expected) = (self.values[first], expected.values[first]);
            let (at, others) = (self.position(first), wrong.count());
            panic!("{found} at {at:?} should be {expected}; {others} more values differ");
        }
    }
}

/// Which values of an FP8 factor `[rows, K]` share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scaling {
    /// 1x128.
    Token,
    /// 128x128.
    Block,
    Row,
    Tensor,
}

impl Scaling {
    pub const ALL: [Self; 4] = [Self::Token, Self::Block, Self::Row, Self::Tensor];
}

/// A factor `[rows, K]` or `[batch, rows, K]`, with scales if it is FP8.
#[derive(Clone, Debug)]
pub struct Factor {
    pub values: Array,
    pub scales: Option<Array>,
}

impl Factor {
    pub fn random(
        dtype: DType,
        shape: &[usize],
        scaling: Scaling,
        data: Data,
        rng: &mut Rng,
    ) -> Self {
        let values = Array::random(dtype, shape, data, rng);
        let (batch, &[rows, k]) = shape.split_last_chunk().unwrap();
        let scale_shape = match scaling {
            Scaling::Token => [batch, &[rows, k.div_ceil(128)]].concat(),
            Scaling::Block => [batch, &[rows.div_ceil(128), k.div_ceil(128)]].concat(),
            Scaling::Row => [batch, &[rows, 1]].concat(),
            Scaling::Tensor => Vec::new(),
        };
        let scales = (dtype == DType::E4M3).then(|| {
            Array::from_fn(DType::F32, &scale_shape, |_| match data {
                Data::Exact => 2_f64.powi(rng.i32(-2..=1)),
                Data::Gaussian => (0.5 + rng.f64()) * if rng.bool() { 1.0 } else { -1.0 },
            })
        });
        Self { values, scales }
    }

    /// Each value times its scale, unrounded.
    pub fn scaled(&self) -> Array {
        let mut scaled = self.values.clone();
        let Some(scales) = &self.scales else { return scaled };
        let ([_, rows, cols], [_, scale_rows, scale_cols]) = (scaled.extents(), scales.extents());
        let entry = |index: usize, size: usize, entries: usize| {
            if entries == size { index } else { (index / 128).min(entries - 1) }
        };
        for (index, value) in scaled.values.iter_mut().enumerate() {
            let [batch, row, col] = self.values.position(index);
            *value *= scales.row(batch, entry(row, rows, scale_rows))[entry(col, cols, scale_cols)];
        }
        scaled
    }
}
