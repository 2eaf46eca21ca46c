//! MXFP8 whose scales are packed four to a word, as DeepGEMM's products write it.

use super::{Quantization, ScaleRule};
use crate::format::PER_WORD;
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Format, Result, Stream, Tensor, TensorMut};

const BLOCK: usize = Format::MXFP8.block()[1];
/// Each word of a tile's rows lies in `BANDS` interleaved bands.
const TILE_ROWS: usize = 128;
const BANDS: usize = 4;
const BAND_ROWS: usize = TILE_ROWS / BANDS;

/// How the I32 words of E8M0 scales lie. The matrices of a stack continue one another's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WordOrder {
    /// `[rows, words]`.
    Rows,
    /// `[rows / 128, words, 128]`, with row `r` at `r % 32 * 4 + r % 128 / 32` of the last axis,
    /// which may also come as `[32, 4]`. Block-scaled tensor cores read this order.
    Tiles,
}

impl WordOrder {
    /// Where the scale of a row's `index`th block lies.
    pub(super) fn address_of(self, words: &Matrices, row: usize, index: usize) -> u64 {
        let word = index / PER_WORD;
        let place = row % BAND_ROWS * BANDS + row % TILE_ROWS / BAND_ROWS;
        let address = match self {
            Self::Rows => words.address_of(0, row, word),
            Self::Tiles => words.address_of(row / TILE_ROWS, word, place),
        };
        address + (index % PER_WORD) as u64
    }
}

/// Splits `x`, which is `[rows, cols]` or `[rows, heads, cols]`, into E4M3 values and a scale for
/// each 32 along the last axis: the least power of two from `max(amax, 1e-4) / 448` on.
///
/// Bytes of the words that belong to no block stay as they are.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct QuantizePacked<'a> {
    x: Tensor<'a>,
    order: WordOrder,
}

impl<'a> QuantizePacked<'a> {
    /// `x` is BF16, FP16 or FP32, in any strides.
    pub fn new(x: Tensor<'a>, order: WordOrder) -> Self {
        Self { x, order }
    }

    /// Fills `values`, which has `x`'s shape, and `words`.
    pub fn run(&self, stream: &Stream, values: TensorMut<'_>, words: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [values, words])
    }

    /// Heads, rows and columns.
    fn sizes(&self) -> Result<[usize; 3]> {
        let [first, second, cols] = check::matrix_stack("x", &self.x)?;
        Ok(if self.x.shape().len() == 3 { [second, first, cols] } else { [1, second, cols] })
    }

    /// The words as a stack, if they have the shape that the order asks for.
    fn stack_of(&self, words: &Tensor<'_>) -> Result<Matrices> {
        let [_, Output { shape, .. }] = self.outputs()?;
        let (WordOrder::Tiles, &[tiles, across, band, place]) = (self.order, words.strides())
        else {
            check::shape("words", words, &shape)?;
            return Ok(Matrices::of(words));
        };
        check::shape("words", words, &[shape[0], shape[1], BAND_ROWS, BANDS])?;
        if band != BANDS * place && !words.layout().is_empty() {
            let found = format!("strides {:?}", words.strides());
            let expected = "last two axes that can be viewed as one";
            return Err(Error::invalid(words.name_or("words"), expected, found));
        }
        let strides = [tiles, across, place];
        // SAFETY: these are the same elements.
        let merged = unsafe {
            Tensor::from_raw_parts(words.address(), DType::I32, words.device(), &shape, &strides)
        };
        Ok(Matrices::of(&merged?))
    }
}

impl Operation<2> for QuantizePacked<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        let [heads, rows, cols] = self.sizes()?;
        let words = (heads * cols.div_ceil(BLOCK)).div_ceil(PER_WORD);
        let shape: &[usize] = match self.order {
            WordOrder::Rows => &[rows, words],
            WordOrder::Tiles => &[rows.div_ceil(TILE_ROWS), words, TILE_ROWS],
        };
        Ok([Output::new(DType::E4M3, self.x.shape()), Output::new(DType::I32, shape)])
    }

    fn validate(&self, [values, words]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        check::input("x", &self.x, device, check::FLOATS)?;
        let shape @ [heads, _, cols] = self.sizes()?;
        check::output("values", values, device, &[DType::E4M3])?;
        check::shape("values", values, self.x.shape())?;
        if heads > 1 && !cols.is_multiple_of(BLOCK) {
            let expected = "a last axis that is a multiple of 32, so that no block spans two heads";
            return Err(check::wrong_shape("values", expected, values));
        }
        if u32::try_from(heads * cols.div_ceil(BLOCK)).is_err() {
            return Err(check::wrong_shape("values", "rows of under 2^32 blocks", values));
        }
        check::output("words", words, device, &[DType::I32])?;
        let scales = self.stack_of(words)?;
        check::disjoint("values", values, &[("x", Some(&self.x))])?;
        check::disjoint("words", words, &[("x", Some(&self.x)), ("values", Some(values))])?;
        Ok(Quantization {
            shape,
            format: Format::MXFP8,
            x: by_head(&self.x),
            values: by_head(values),
            scales,
            power_of_two_scales: false,
            rule: ScaleRule::Ceil,
            tensor_scale: None,
            zero_points: None,
            word_order: Some(self.order),
        })
    }
}

fn by_head(tensor: &Tensor<'_>) -> Matrices {
    let stack = Matrices::of(tensor);
    match tensor.shape().len() {
        3 => Matrices { batch_stride: stack.row_stride, row_stride: stack.batch_stride, ..stack },
        _ => stack,
    }
}
