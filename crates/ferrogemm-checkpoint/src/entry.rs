//! One tensor of a model: plain, or a quantized weight that several stored tensors make up.

use std::path::Path;

use ferrogemm::{DType, Format};

use crate::Result;
use crate::dtype::Dtype;
use crate::layout::{Layout, Quantization};
use crate::scales::Scales;
use crate::stored::Stored;
use crate::weight::{QuantizedWeight, Scaling};

/// A plain tensor, or the values of a quantized weight together with all that scales them.
///
/// Four-bit values are described and read as `ferrogemm` takes them, whatever their layout in the
/// file: as pairs along K, in bytes of shape `[.., N, K / 2]`.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The values as the file has them, which for four bits is not how they are given out.
    pub(crate) stored: Stored,
    pub(crate) quantization: Option<Box<Quantization>>,
}

impl Entry {
    /// Its name in the file. Packed values go by that of the weight that they stand for.
    pub fn name(&self) -> &str {
        self.quantization.as_ref().map_or(&self.stored.name, |weight| &weight.name)
    }

    /// Every tensor of the files that it uses up, starting with its values.
    #[doc(hidden)]
    pub fn stored_names(&self) -> Vec<&str> {
        let companions = self.quantization.iter().flat_map(|weight| weight.layout.companions());
        [&self.stored].into_iter().chain(companions).map(|tensor| &*tensor.name).collect()
    }

    /// The file that holds its values.
    pub fn path(&self) -> &Path {
        &self.stored.path
    }

    /// The element type as torch and NumPy call it, such as `bfloat16` or `float8_e4m3fn`.
    pub fn dtype(&self) -> &'static str {
        self.element().torch_name
    }

    /// The size of each axis, in such elements.
    pub fn shape(&self) -> &[usize] {
        self.quantization.as_ref().map_or(&self.stored.shape, |weight| &weight.value_shape)
    }

    /// The shape of the numbers that it stands for, which for a four-bit weight is `[.., N, K]`.
    pub fn weight_shape(&self) -> Vec<usize> {
        let mut shape = self.shape().to_vec();
        if let (true, Some(pairs)) = (self.is_four_bit(), shape.last_mut()) {
            *pairs *= 2;
        }
        shape
    }

    /// The size of its elements together.
    pub fn bytes(&self) -> usize {
        self.shape().iter().product::<usize>() * self.element().size
    }

    /// The format that [`Entry::read_quantized`] gives, or `None` for a plain tensor.
    pub fn format(&self) -> Option<Format> {
        self.quantization.as_ref().map(|weight| weight.format)
    }

    /// Present for E4M3 weights. [`Entry::read_quantized`] reads the scales of any format.
    pub fn scales(&self) -> Option<&Scales> {
        match &self.quantization.as_ref()?.layout {
            Layout::Fp8(scales) if self.stored.dtype == Dtype::E4M3 => Some(scales),
            _ => None,
        }
    }

    /// Fills `bytes`, which has [`Entry::bytes`] of them, with row-major, little-endian elements.
    pub fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        if bytes.len() != self.bytes() {
            let sizes = format!("{} bytes, got {}", self.bytes(), bytes.len());
            return Err(self.stored.error(format!("expected a buffer of {sizes}")));
        }
        match self.quantization.as_ref().map(|weight| &weight.layout) {
            Some(Layout::Int4(int4)) => int4.read_values(&self.stored, bytes),
            _ => self.stored.read_into(0, bytes),
        }
    }

    /// Reads a quantized weight whole. A plain tensor is an error.
    pub fn read_quantized(&self) -> Result<QuantizedWeight> {
        let format = self.quantized()?.format;
        let Scaling { scales, tensor_scale, zero_points } = self.read_scaling()?;
        let mut values = self.stored.buffer(self.bytes())?;
        self.read_into(&mut values)?;
        let shape = self.weight_shape();
        Ok(QuantizedWeight { format, shape, values, scales, tensor_scale, zero_points })
    }

    /// All of [`Entry::read_quantized`] but the values.
    #[doc(hidden)]
    pub fn read_scaling(&self) -> Result<Scaling> {
        self.quantized()?.layout.read_scaling()
    }

    pub(crate) fn is_four_bit(&self) -> bool {
        self.format().is_some_and(|format| matches!(format.element(), DType::E2M1x2 | DType::I4x2))
    }

    fn quantized(&self) -> Result<&Quantization> {
        self.quantization.as_deref().ok_or_else(|| self.stored.error("it is not quantized"))
    }

    fn element(&self) -> Dtype {
        if self.is_four_bit() { Dtype::U8 } else { self.stored.dtype }
    }
}
