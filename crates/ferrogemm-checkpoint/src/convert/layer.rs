//! What a tensor of the source becomes.

use std::iter::StepBy;
use std::ops::Range;

use ferrogemm::{DType, Format};

use crate::Entry;
use crate::dtype::Dtype;
use crate::written::{Weight, int4_like};

/// A quantized weight of the result, and where its numbers are in the source.
pub(super) struct Layer {
    pub weight: Weight,
    pub cut: Cut,
    /// Whether the source has these very values and scales.
    pub is_exact: bool,
}

/// Some rows of some of a tensor's matrices.
#[derive(Clone)]
pub(super) struct Cut {
    pub matrices: Range<usize>,
    /// Whether the source's columns are those rows.
    pub is_transposed: bool,
    pub first_row: usize,
    pub step: usize,
}

/// The bias of one expert's layer, which is some of the elements of a source.
pub(super) struct Bias {
    pub name: String,
    pub elements: StepBy<Range<usize>>,
}

impl Layer {
    pub fn whole(source: &Entry, format: Format) -> Self {
        let shape = source.weight_shape();
        let matrices = 0..shape.iter().rev().skip(2).product();
        let cut = Cut { matrices, is_transposed: false, first_row: 0, step: 1 };
        Self::new(source, source.name().into(), shape, cut, format)
    }

    pub fn new(source: &Entry, name: String, shape: Vec<usize>, cut: Cut, format: Format) -> Self {
        let keeps_blocks =
            !cut.is_transposed && (format.block()[0] == 1 || shape == source.weight_shape());
        // Plain `int4` asks for no variant in particular.
        let suits = |own: &Format| {
            *own == format || (format == Format::INT4 && own.element() == format.element())
        };
        let exact = own_format(source).filter(|own| keeps_blocks && suits(own));
        let format = exact.unwrap_or_else(|| with_scales_for(source.stored.dtype, format));
        Self { weight: Weight { name, format, shape }, cut, is_exact: exact.is_some() }
    }
}

impl Cut {
    /// The source's lines that hold these rows of the layer, from the first to the last.
    pub fn span(&self, rows: &Range<usize>) -> Range<usize> {
        self.first_row + rows.start * self.step..self.first_row + (rows.end - 1) * self.step + 1
    }
}

/// The scales of any FP8 are read as FP32, even those of MXFP8.
fn own_format(source: &Entry) -> Option<Format> {
    let is_mxfp8 = source.scales().is_some_and(|scales| {
        scales.stored.dtype.is_exponent() && scales.block == Format::MXFP8.block()
    });
    if is_mxfp8 { Some(Format::MXFP8) } else { source.format() }
}

/// INT4's kernels are fastest with scales in the type of the activations.
fn with_scales_for(weights: Dtype, format: Format) -> Format {
    match format.element() {
        DType::I4x2 if weights == Dtype::F16 => int4_like(format, DType::F16, format.block()[1]),
        _ => format,
    }
}
