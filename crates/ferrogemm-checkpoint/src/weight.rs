//! A quantized weight in memory.

use ferrogemm::{DType, Device, Format, Operand, Tensor};

/// The row-major tensors of a quantized matrix, or of a stack of them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizedWeight {
    /// The types of its values and scales, and their blocks.
    pub format: Format,
    /// The shape of the numbers that it stands for, `[.., N, K]`.
    pub shape: Vec<usize>,
    /// Each matrix has [`Format::value_shape`].
    pub values: Vec<u8>,
    /// Little-endian elements of [`Format::scale`]. Each matrix has [`Format::scale_shape`].
    pub scales: Vec<u8>,
    /// For NVFP4, a factor for each matrix.
    pub tensor_scale: Option<Vec<f32>>,
    /// For INT4 that has them, one for each scale.
    pub zero_points: Option<Vec<u8>>,
}

/// Those fields of a [`QuantizedWeight`].
#[allow(missing_docs)]
#[derive(Default)]
pub struct Scaling {
    pub scales: Vec<u8>,
    pub tensor_scale: Option<Vec<f32>>,
    pub zero_points: Option<Vec<u8>>,
}

impl QuantizedWeight {
    /// A view on the CPU, with its format stated. It fails if the fields no longer fit each other,
    /// or there are more axes than a [`Tensor`] has.
    pub fn operand(&self) -> ferrogemm::Result<Operand<'_>> {
        let Some((batch, &[rows, cols])) = self.shape.split_last_chunk() else {
            return Err(ferrogemm::Error::invalid("shape", "two axes or more", self.shape.len()));
        };
        let value_shape = [batch, &self.format.value_shape(rows, cols)].concat();
        let scale_shape = [batch, &self.format.scale_shape(rows, cols)].concat();
        let values = Tensor::from_slice(&self.values, &value_shape)?;
        let scales = view(&self.scales, self.format.scale(), &scale_shape)?;
        let mut operand = Operand::scaled(values, scales).with_format(self.format);
        if let Some(factors) = &self.tensor_scale {
            operand = operand.tensor_scale(Tensor::from_slice(factors, batch)?);
        }
        if let Some(zero_points) = &self.zero_points {
            operand = operand.zero_points(Tensor::from_slice(zero_points, &scale_shape)?);
        }
        Ok(operand)
    }
}

fn view<'a>(bytes: &'a [u8], dtype: DType, shape: &[usize]) -> ferrogemm::Result<Tensor<'a>> {
    // A view of one byte for each element checks the shape, and works out the strides.
    let counted = Tensor::from_slice(&bytes[..bytes.len() / dtype.size()], shape)?;
    let address = bytes.as_ptr() as u64;
    // SAFETY: `bytes` holds that many elements of `dtype`, and is borrowed for 'a.
    unsafe { Tensor::from_raw_parts(address, dtype, Device::Cpu, shape, counted.strides()) }
}
