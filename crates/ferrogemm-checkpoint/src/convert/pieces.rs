//! Reads a layer out of a source, a few megabytes at a time.

use std::ops::Range;

use ferrogemm::{DType, Dequantize, Format, Stream, TensorMut};

use super::layer::{Cut, Layer};
use super::rounding;
use crate::scales::BLOCK;
use crate::stored::NOT_FINITE;
use crate::weight::Scaling;
use crate::{Entry, QuantizedWeight, Result};

pub(super) const PIECE_ELEMENTS: usize = 1 << 22;

/// Some rows of one of a layer's matrices. They start on a whole block.
pub(super) struct Piece {
    /// Among those of the source.
    matrix: usize,
    rows: Range<usize>,
}

pub(super) fn pieces(layer: &Layer) -> impl Iterator<Item = Piece> {
    let shape = layer.weight.matrix();
    (layer.cut.matrices.clone())
        .flat_map(move |matrix| bands(shape).map(move |rows| Piece { matrix, rows }))
}

fn bands([rows, cols]: [usize; 2]) -> impl Iterator<Item = Range<usize>> {
    let height = (PIECE_ELEMENTS / cols).max(1).next_multiple_of(BLOCK);
    (0..rows).step_by(height).map(move |row| row..rows.min(row + height))
}

impl Piece {
    pub fn shape(&self, layer: &Layer) -> [usize; 2] {
        [self.rows.len(), layer.weight.matrix()[1]]
    }
}

/// A source with the scales that it has.
pub(super) struct Opened<'a> {
    entry: &'a Entry,
    /// Of one matrix, in numbers.
    shape: [usize; 2],
    scaling: Scaling,
    /// The values of INT4, whose rows may be spread over all of its tensor.
    codes: Option<Vec<u8>>,
}

impl<'a> Opened<'a> {
    pub fn new(entry: &'a Entry) -> Result<Self> {
        let shape = *entry.weight_shape().last_chunk().expect("layers come from matrices");
        let scaling = entry.format().map(|_| entry.read_scaling()).transpose()?.unwrap_or_default();
        let mut codes = None;
        if entry.format().is_some_and(|format| format.element() == DType::I4x2) {
            entry.read_into(codes.insert(entry.stored.buffer(entry.bytes())?))?;
        }
        Ok(Self { entry, shape, scaling, codes })
    }

    /// Row by row, and all within the range of the layer's format.
    pub fn numbers(&self, layer: &Layer, piece: &Piece) -> Result<Vec<f32>> {
        let (cut @ Cut { step, .. }, [rows, cols]) = (&layer.cut, self.shape);
        let span = cut.span(&piece.rows);
        let numbers = if cut.is_transposed {
            let mut numbers = vec![0.0; piece.rows.len() * rows];
            for band in bands(self.shape) {
                let window = self.window(piece.matrix, band.clone(), span.clone())?;
                for (col, target) in (0..).step_by(*step).zip(numbers.chunks_mut(rows)) {
                    let column = window[col..].iter().step_by(span.len());
                    target[band.clone()].iter_mut().zip(column).for_each(|(to, from)| *to = *from);
                }
            }
            numbers
        } else {
            every(*step, cols, self.window(piece.matrix, span, 0..cols)?)
        };
        let (stored, format) = (&self.entry.stored, layer.weight.format);
        let largest = rounding::largest(format);
        if numbers.iter().fold(true, |all, number| all & (number.abs() <= largest)) {
            Ok(numbers)
        } else if numbers.iter().all(|number| number.is_finite()) {
            Err(stored
                .error(format!("it holds magnitudes over {largest:e}, too large for {format}")))
        } else {
            Err(stored.error(NOT_FINITE))
        }
    }

    /// The source's own values and scales, for a layer that [is exact](Layer::is_exact).
    pub fn unchanged(&self, layer: &Layer, piece: &Piece) -> Result<QuantizedWeight> {
        let span = layer.cut.span(&piece.rows);
        let mut weight = self.quantized(piece.matrix, span.clone())?;
        for bytes in
            [&mut weight.values, &mut weight.scales].into_iter().chain(&mut weight.zero_points)
        {
            *bytes = every(layer.cut.step, bytes.len() / span.len(), std::mem::take(bytes));
        }
        if layer.weight.format == Format::MXFP8 {
            let exponent = |scale: &[u8; 4]| (u32::from_le_bytes(*scale) >> 23) as u8;
            weight.scales = weight.scales.as_chunks().0.iter().map(exponent).collect();
        }
        Ok(QuantizedWeight {
            format: layer.weight.format,
            shape: piece.shape(layer).into(),
            ..weight
        })
    }

    fn window(&self, matrix: usize, rows: Range<usize>, cols: Range<usize>) -> Result<Vec<f32>> {
        let (stored, [height, width]) = (&self.entry.stored, self.shape);
        let Some(format) = self.entry.format() else {
            let first = (matrix * height + rows.start) * width + cols.start;
            let run = if cols.len() == width { rows.len() * width } else { cols.len() };
            let mut bytes = stored.buffer(rows.len() * cols.len() * stored.dtype.size)?;
            let starts = (first..).step_by(width).map(|start| start * stored.dtype.size);
            stored.read_runs(starts.zip(bytes.chunks_mut(run * stored.dtype.size)))?;
            return Ok(stored.dtype.decode(&bytes));
        };
        let above = rows.start % format.block()[0];
        let weight = self.quantized(matrix, rows.start - above..rows.end)?;
        let mut numbers = vec![0.0_f32; weight.shape.iter().product()];
        let mut dequantize = || {
            let out = TensorMut::from_slice(&mut numbers, &weight.shape)?;
            Dequantize::new(weight.operand()?).run(&Stream::cpu(), out)
        };
        dequantize().map_err(|error| stored.error(error))?;
        Ok(numbers.chunks(width).skip(above).flat_map(|row| &row[cols.clone()]).copied().collect())
    }

    /// `rows` start on a whole block.
    fn quantized(&self, matrix: usize, rows: Range<usize>) -> Result<QuantizedWeight> {
        let (format, [height, width]) = (self.entry.format().expect("it has scales"), self.shape);
        let row_bytes = format.value_shape(1, width)[1];
        let (first, count) = ((matrix * height + rows.start) * row_bytes, rows.len() * row_bytes);
        let values = match &self.codes {
            Some(codes) => codes[first..][..count].into(),
            None => self.entry.stored.read(first, count)?,
        };
        let scales_in = |rows| format.scale_shape(rows, width).iter().product::<usize>();
        let (first, count) =
            (matrix * scales_in(height) + scales_in(rows.start), scales_in(rows.len()));
        let part = |all: &[u8], size: usize| Vec::from(&all[first * size..][..count * size]);
        let Scaling { scales, tensor_scale, zero_points } = &self.scaling;
        Ok(QuantizedWeight {
            format,
            shape: vec![rows.len(), width],
            values,
            scales: part(scales, format.scale().size()),
            tensor_scale: tensor_scale.as_ref().map(|all| vec![all[matrix]]),
            zero_points: zero_points.as_ref().map(|all| part(all, 1)),
        })
    }
}

/// The first of each `step` lines.
fn every<T: Copy>(step: usize, line: usize, all: Vec<T>) -> Vec<T> {
    if step == 1 { all } else { all.chunks(line).step_by(step).flatten().copied().collect() }
}
