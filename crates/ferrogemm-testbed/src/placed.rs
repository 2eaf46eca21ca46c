//! Arrays in a device's memory, in any layout, with gaps that show stray reads and writes.

use ferrogemm::{Buffer, DType, E4M3, E5M2, E8M0, Element, Stream, Tensor, TensorMut, bf16, f16};

use crate::coded::e8m0_code;
use crate::{Array, Rng};

/// Fills the gaps of an output. It is finite, so that a stray NaN shows too.
fn canary(dtype: DType) -> f64 {
    match dtype {
        DType::E5M2 | DType::E8M0 => 16384.0,
        DType::U8 => 165.0,
        _ => -416.0,
    }
}

/// Canaries before and after an output. The count keeps the alignment.
const GUARD: usize = 256;

/// Where an array's elements lie. The default is dense and row-major.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub column_major: bool,
    /// Whether lines have a gap between them, and start at multiples of 16 elements.
    pub padded: bool,
    /// Whether the matrices of a batch take turns line by line.
    pub interleaved: bool,
    /// Elements before the first.
    pub offset: usize,
    /// Elements between neighbours in a line.
    pub spacing: usize,
}

impl Layout {
    pub const ROWS: Self =
        Self { column_major: false, padded: false, interleaved: false, offset: 0, spacing: 0 };
    pub const COLUMNS: Self = Self { column_major: true, ..Self::ROWS };
    pub const PADDED_ROWS: Self = Self { padded: true, ..Self::ROWS };
    pub const PADDED_COLUMNS: Self = Self { padded: true, ..Self::COLUMNS };
    pub const ODD_OFFSET: Self = Self { offset: 1, ..Self::PADDED_ROWS };
    pub const SPACED: Self = Self { spacing: 2, ..Self::ROWS };

    pub fn random(rng: &mut Rng) -> Self {
        Self {
            column_major: rng.u8(..3) == 0,
            padded: rng.u8(..3) != 0,
            interleaved: rng.u8(..4) == 0,
            offset: [0, 0, 0, 0, 1, 4, 8, 16][rng.usize(..8)],
            spacing: usize::from(rng.u8(..8) == 0),
        }
    }

    fn strides(&self, [batch, rows, cols]: [usize; 3]) -> [usize; 3] {
        let (lines, len) = if self.column_major { (cols, rows) } else { (rows, cols) };
        let step = 1 + self.spacing;
        let pitch = if self.padded { (len * step + 1).next_multiple_of(16) } else { len * step };
        let (matrix, line) =
            if self.interleaved { (pitch, batch * pitch) } else { (lines * pitch, pitch) };
        if self.column_major { [matrix, step, line] } else { [matrix, line, step] }
    }
}

/// An array on a device.
pub struct Placed {
    memory: Box<dyn Memory>,
    stream: Stream,
    /// What it held at first.
    pub initial: Array,
    offset: usize,
    strides: [usize; 3],
}

impl Placed {
    /// With NaN in the gaps, or the largest integer. The allocation ends at the last element, so
    /// the simulator and memcheck see a read past it.
    pub fn input(stream: &Stream, array: &Array, layout: Layout) -> Self {
        Self::new(stream, array, layout, f64::NAN, 0)
    }

    /// With canaries in the gaps and at both ends.
    pub fn output(stream: &Stream, array: &Array, layout: Layout) -> Self {
        Self::new(stream, array, layout, canary(array.dtype), GUARD)
    }

    /// An output full of NaN, which shows any element that is left out.
    pub fn blank(stream: &Stream, dtype: DType, shape: &[usize], layout: Layout) -> Self {
        Self::output(stream, &Array::filled(dtype, shape, f64::NAN), layout)
    }

    fn new(stream: &Stream, array: &Array, layout: Layout, gap: f64, guard: usize) -> Self {
        let (offset, strides) = (guard + layout.offset, layout.strides(array.extents()));
        let end = cells(array, offset, strides).last().map_or(offset, |last| last + 1);
        let mut image = vec![gap; end + guard];
        cells(array, offset, strides).zip(&array.values).for_each(|(at, &value)| image[at] = value);
        let integer = |value: f64| if value.is_nan() { f64::INFINITY } else { value };
        let memory = match array.dtype {
            DType::E4M3 => {
                upload(stream, &image, |x| E4M3::from_f32(x as f32), |x| x.to_f32().into())
            }
            DType::E5M2 => {
                upload(stream, &image, |x| E5M2::from_f32(x as f32), |x| x.to_f32().into())
            }
            DType::E8M0 => {
                upload(stream, &image, |x| E8M0::from_bits(e8m0_code(x)), |x| x.to_f32().into())
            }
            DType::U8 => upload(stream, &image, |x| integer(x) as u8, f64::from),
            DType::BF16 => upload(stream, &image, |x| bf16::from_f32(x as f32), bf16::to_f64),
            DType::F16 => upload(stream, &image, |x| f16::from_f32(x as f32), f16::to_f64),
            DType::F32 => upload(stream, &image, |x| x as f32, f64::from),
            DType::I32 => upload(stream, &image, |x| integer(x) as i32, f64::from),
            DType::I64 => upload(stream, &image, |x| integer(x) as i64, |x| x as f64),
            other => panic!("cannot place {other}"),
        };
        Self { memory, stream: stream.clone(), initial: array.clone(), offset, strides }
    }

    pub fn tensor(&self) -> Tensor<'_> {
        let shape = &self.initial.shape;
        let strides = &self.strides[3 - shape.len()..];
        self.memory.whole().as_strided(self.offset, shape, strides).unwrap()
    }

    pub fn tensor_mut(&mut self) -> TensorMut<'_> {
        let shape = &self.initial.shape;
        let strides = &self.strides[3 - shape.len()..];
        self.memory.whole_mut().as_strided(self.offset, shape, strides).unwrap()
    }

    /// What an output holds now. Panics if a canary has changed.
    pub fn read(&self) -> Array {
        let (mut image, canary) = (self.memory.download(&self.stream), canary(self.initial.dtype));
        let values = cells(&self.initial, self.offset, self.strides)
            .map(|at| std::mem::replace(&mut image[at], canary))
            .collect();
        if let Some(at) = image.iter().position(|&value| value != canary) {
            let (value, at, strides) = (image[at], at as i64 - self.offset as i64, self.strides);
            panic!("{value} was written outside the output, at {at} under strides {strides:?}");
        }
        Array { dtype: self.initial.dtype, shape: self.initial.shape.clone(), values }
    }
}

/// The place of each element, in row-major order.
fn cells(array: &Array, offset: usize, strides: [usize; 3]) -> impl Iterator<Item = usize> {
    let [batch, rows, cols] = array.extents();
    (0..batch * rows).flat_map(move |line| {
        let start = offset + line / rows * strides[0] + line % rows * strides[1];
        (0..cols).map(move |col| start + col * strides[2])
    })
}

/// A buffer of any element type.
trait Memory: Send + Sync {
    fn whole(&self) -> Tensor<'_>;
    fn whole_mut(&mut self) -> TensorMut<'_>;
    fn download(&self, stream: &Stream) -> Vec<f64>;
}

impl<T: Element> Memory for (Buffer<T>, fn(T) -> f64) {
    fn whole(&self) -> Tensor<'_> {
        self.0.tensor(&[self.0.len()]).unwrap()
    }

    fn whole_mut(&mut self) -> TensorMut<'_> {
        self.0.tensor_mut(&[self.0.len()]).unwrap()
    }

    fn download(&self, stream: &Stream) -> Vec<f64> {
        stream.download(&self.0).unwrap().into_iter().map(self.1).collect()
    }
}

fn upload<T: Element>(
    stream: &Stream,
    image: &[f64],
    narrow: impl Fn(f64) -> T,
    widen: fn(T) -> f64,
) -> Box<dyn Memory> {
    let elements: Vec<T> = image.iter().map(|&value| narrow(value)).collect();
    Box::new((stream.upload(&elements).unwrap(), widen))
}
