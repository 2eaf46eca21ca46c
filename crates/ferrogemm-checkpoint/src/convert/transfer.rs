//! Moves one tensor into its new file, a few megabytes at a time.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use ferrogemm::{Block, E4M3, Quantize, Stream, Tensor, TensorMut};

use crate::dtype::Dtype;
use crate::scales::{self, BLOCK};
use crate::stored::Stored;
use crate::{Entry, Result};

const PIECE_ELEMENTS: usize = 1 << 22;

pub(super) struct Transfer<'a> {
    pub source: &'a Entry,
    pub values: Stored,
    pub scales: Option<Stored>,
}

impl<'a> Transfer<'a> {
    /// Describes the tensors that `source` becomes in the file at `path`, but for their offsets.
    pub fn new(source: &'a Entry, to_fp8: bool, path: &Arc<Path>) -> Self {
        let copy = Stored { path: path.clone(), ..source.stored.clone() };
        let Some((batch, &[rows, cols])) = source.shape().split_last_chunk().filter(|_| to_fp8)
        else {
            return Self { source, values: copy, scales: None };
        };
        let scales = Stored {
            name: scales::standard_name(source.name()),
            dtype: Dtype::F32,
            shape: [batch, &Block::PerBlock.scale_shape(rows, cols)].concat(),
            ..copy.clone()
        };
        Self { source, values: Stored { dtype: Dtype::E4M3, ..copy }, scales: Some(scales) }
    }

    /// Whether FP8 values have to be rounded a second time, as their blocks are not 128x128.
    pub fn rounds_again(&self) -> bool {
        self.source.scales().is_some_and(|scales| scales.block != [BLOCK; 2])
    }

    /// `advance` hears of the source's bytes as they are done.
    pub fn run(&self, file: &File, advance: &mut dyn FnMut(u64)) -> Result<()> {
        let Some(target) = &self.scales else { return self.copy(file, advance) };
        let scales = match self.source.scales() {
            Some(scales) if !self.rounds_again() => self.copy(file, advance).and(scales.read())?,
            _ => self.quantize(file, advance)?,
        };
        write(file, target, 0, &Vec::from_iter(scales.into_iter().flat_map(f32::to_le_bytes)))
    }

    fn copy(&self, file: &File, advance: &mut dyn FnMut(u64)) -> Result<()> {
        let source = &self.source.stored;
        for first in (0..source.len()).step_by(PIECE_ELEMENTS) {
            let bytes = source.read(first, PIECE_ELEMENTS.min(source.len() - first))?;
            write(file, &self.values, first, &bytes)?;
            advance(bytes.len() as u64);
        }
        Ok(())
    }

    /// Writes the values, and returns their scales.
    fn quantize(&self, file: &File, advance: &mut dyn FnMut(u64)) -> Result<Vec<f32>> {
        let source = &self.source.stored;
        let &[rows, cols] = source.shape.last_chunk().expect("only matrices get scales");
        let old_scales =
            self.source.scales().map(|old| Ok((old.read()?, old.block[1]))).transpose()?;
        let band = (PIECE_ELEMENTS / cols).max(1).next_multiple_of(BLOCK);
        let mut scales = Vec::new();
        for matrix_row in (0..source.len() / cols).step_by(rows) {
            for row in (0..rows).step_by(band) {
                let (first_row, shape) = (matrix_row + row, [band.min(rows - row), cols]);
                let bytes = source.read(first_row * cols, shape[0] * cols)?;
                let numbers = match &old_scales {
                    None => source.dtype.decode(&bytes),
                    Some((old, across)) => {
                        let old = &old[first_row * cols.div_ceil(*across)..];
                        dequantize(&bytes, cols, old, *across)
                    }
                };
                let (values, new) =
                    quantize(&numbers, shape).map_err(|error| source.error(error))?;
                if new.iter().any(|scale| scale.is_nan()) {
                    return Err(source.error("it holds a NaN or an infinity"));
                }
                write(file, &self.values, first_row * cols, &values)?;
                scales.extend(new);
                advance(bytes.len() as u64);
            }
        }
        Ok(scales)
    }
}

/// Each row has a scale for each `across` values.
fn dequantize(values: &[u8], cols: usize, scales: &[f32], across: usize) -> Vec<f32> {
    let blocks = values.chunks(cols).flat_map(|row| row.chunks(across));
    (blocks.zip(scales))
        .flat_map(|(block, scale)| {
            block.iter().map(move |&bits| E4M3::from_bits(bits).to_f32() * scale)
        })
        .collect()
}

fn quantize(numbers: &[f32], shape: [usize; 2]) -> ferrogemm::Result<(Vec<u8>, Vec<f32>)> {
    let grid = Block::PerBlock.scale_shape(shape[0], shape[1]);
    let (mut values, mut scales) =
        (vec![E4M3::default(); numbers.len()], vec![0.0; grid[0] * grid[1]]);
    Quantize::new(Tensor::from_slice(numbers, &shape)?, Block::PerBlock).run(
        &Stream::cpu(),
        TensorMut::from_slice(&mut values, &shape)?,
        TensorMut::from_slice(&mut scales, &grid)?,
    )?;
    Ok((values.into_iter().map(E4M3::to_bits).collect(), scales))
}

fn write(file: &File, tensor: &Stored, first: usize, bytes: &[u8]) -> Result<()> {
    let position = tensor.offset + (first * tensor.dtype.size) as u64;
    file.write_all_at(bytes, position).map_err(|error| tensor.error(error))
}
