//! Moves one tensor of the source into its new file.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use super::choice::Choice;
use super::layer::{Bias, Layer};
use super::pieces::{Opened, PIECE_ELEMENTS, pieces};
use super::rounding;
use super::tensor_scales::TensorScales;
use crate::layout::int4::PER_WORD;
use crate::stored::Stored;
use crate::written::{Layout, Part};
use crate::{Entry, QuantizedWeight, Result};

pub(super) struct Transfer<'a> {
    source: &'a Entry,
    fate: Fate<'a>,
    /// What it becomes, layer by layer.
    pub tensors: Vec<Stored>,
}

enum Fate<'a> {
    Copied,
    Quantized(&'a [Layer], &'a Layout),
    Split(&'a [Bias]),
}

impl<'a> Transfer<'a> {
    /// Describes the tensors that `source` becomes in the file at `path`, but for their offsets.
    pub fn new(
        source: &'a Entry,
        choice: &'a Choice,
        layout: &'a Layout,
        path: &Arc<Path>,
    ) -> Self {
        let tensor = |name: &str, dtype, shape: &[usize]| Stored {
            path: path.clone(),
            source: None,
            name: name.into(),
            dtype,
            shape: shape.into(),
            offset: 0,
        };
        let (name, dtype) = (source.name(), source.stored.dtype);
        let (fate, tensors) = if let Some(layers) = choice.layers.get(name) {
            let slots = layers.iter().flat_map(|layer| layout.slots(&layer.weight.name));
            let tensors = slots.map(|slot| tensor(&slot.name, slot.dtype, &slot.shape));
            (Fate::Quantized(layers, layout), tensors.collect())
        } else if let Some(biases) = choice.biases.get(name) {
            let tensors =
                biases.iter().map(|bias| tensor(&bias.name, dtype, &[bias.elements.len()]));
            (Fate::Split(biases), tensors.collect())
        } else {
            (Fate::Copied, vec![tensor(name, dtype, source.shape())])
        };
        Self { source, fate, tensors }
    }

    /// `advance` hears of the source's bytes as they are done.
    pub fn run(
        &self,
        file: &File,
        scales: &mut TensorScales<'a>,
        advance: &mut dyn FnMut(u64),
    ) -> Result<()> {
        let (stored, mut outputs) = (
            &self.source.stored,
            self.tensors.iter().map(|tensor| Output { file, tensor, written: 0 }),
        );
        match self.fate {
            Fate::Copied => {
                let mut output = outputs.next().expect("a copy has one tensor");
                for first in (0..stored.len()).step_by(PIECE_ELEMENTS) {
                    let bytes = stored.read(first, PIECE_ELEMENTS.min(stored.len() - first))?;
                    output.append(&bytes)?;
                    advance(bytes.len() as u64);
                }
            }
            Fate::Split(biases) => {
                let (all, size) = (stored.read_all()?, stored.dtype.size);
                for (bias, mut output) in biases.iter().zip(outputs) {
                    let bytes = bias.elements.clone().flat_map(|at| &all[at * size..][..size]);
                    output.append(&Vec::from_iter(bytes.copied()))?;
                }
                advance(all.len() as u64);
            }
            Fate::Quantized(layers, layout) => {
                let source = Opened::new(self.source)?;
                let bits = if self.source.is_four_bit() { 4 } else { 8 * stored.dtype.size as u64 };
                let mut bits_done = 0;
                for layer in layers {
                    let parts = layout.slots(&layer.weight.name).into_iter().map(|slot| slot.part);
                    let mut outputs = Vec::from_iter(parts.zip(&mut outputs));
                    let repeats = layout.repeats(&layer.weight.name, layer.weight.format);
                    for piece in pieces(layer) {
                        let shape = piece.shape(layer);
                        let weight = if layer.is_exact {
                            source.unchanged(layer, &piece)?
                        } else {
                            let (numbers, factor) =
                                (source.numbers(layer, &piece)?, scales.of(layer)?);
                            rounding::quantize(numbers, shape, layer.weight.format, factor)
                                .map_err(|error| stored.error(error))?
                        };
                        if weight.tensor_scale.iter().flatten().any(|it| it.recip().is_infinite()) {
                            return Err(stored.error("its tensor scale has no reciprocal to store"));
                        }
                        for (part, output) in &mut outputs {
                            output.append_part(*part, &weight, layer, repeats)?;
                        }
                        let before = bits_done / 8;
                        bits_done += bits * (shape[0] * shape[1]) as u64;
                        advance(bits_done / 8 - before);
                    }
                }
            }
        }
        Ok(())
    }
}

/// A tensor that is written from its start to its end.
struct Output<'a> {
    file: &'a File,
    tensor: &'a Stored,
    written: usize,
}

impl Output<'_> {
    fn append_part(
        &mut self,
        part: Part,
        piece: &QuantizedWeight,
        layer: &Layer,
        repeats: usize,
    ) -> Result<()> {
        let groups = *self.tensor.shape.last().expect("each part has an axis");
        let own_groups = piece.format.scale_shape(1, piece.shape[1])[1];
        let repeated = |entries: &[u8], size: usize| {
            let stored = |row: &[u8]| {
                Vec::from_iter(
                    (0..groups).flat_map(|at| &row[at / repeats * size..][..size]).copied(),
                )
            };
            Vec::from_iter(entries.chunks(own_groups * size).flat_map(stored))
        };
        match part {
            Part::Values => self.append(&piece.values),
            Part::Scales if repeats == 1 => self.append(&piece.scales),
            Part::Scales => self.append(&repeated(&piece.scales, piece.format.scale().size())),
            Part::ZeroPoints => {
                let codes = repeated(piece.zero_points.as_deref().unwrap_or_default(), 1);
                self.append(&packed_down(&codes, groups))
            }
            Part::GlobalScale | Part::Shape if self.written > 0 => Ok(()),
            Part::GlobalScale => {
                let factor = piece.tensor_scale.as_ref().map_or(1.0, |factors| factors[0]);
                self.append(&factor.recip().to_le_bytes())
            }
            Part::Shape => self.append(
                layer.weight.matrix().map(|size| (size as i64).to_le_bytes()).as_flattened(),
            ),
        }
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let position = self.tensor.offset + self.written as u64;
        self.written += bytes.len();
        self.file.write_all_at(bytes, position).map_err(|error| self.tensor.error(error))
    }
}

/// Words of eight codes from each column.
fn packed_down(codes: &[u8], cols: usize) -> Vec<u8> {
    let word = |band: &[u8], col: usize| {
        band[col..].iter().step_by(cols).rfold(0, |word, &code| word << 4 | u32::from(code))
    };
    let words =
        codes.chunks(PER_WORD * cols).flat_map(|band| (0..cols).map(move |col| word(band, col)));
    words.flat_map(u32::to_le_bytes).collect()
}
