//! From wide floats to FP8 values with a scale for each block.

use super::check;
use super::matrices::Matrices;
use super::operand::SCALE_BLOCK;
use crate::plan::quantize::plan;
use crate::{DType, Device, Result, Stream, Tensor, TensorMut, cpu, launch};

/// Which values of a matrix share a scale. The last block of an axis may be partial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Block {
    /// 1x128, for activations.
    PerToken,
    /// 128x1, for the operands of a weight gradient, whose K runs down the columns.
    PerChannel,
    /// 128x128, for weights.
    PerBlock,
    /// A whole row.
    PerRow,
}

impl Block {
    /// The shape of the scales of one `[rows, cols]` matrix.
    pub const fn scale_shape(self, rows: usize, cols: usize) -> [usize; 2] {
        match self {
            Self::PerToken => [rows, cols.div_ceil(SCALE_BLOCK)],
            Self::PerChannel => [rows.div_ceil(SCALE_BLOCK), cols],
            Self::PerBlock => [rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)],
            Self::PerRow => [rows, 1],
        }
    }
}

/// Splits `x` into E4M3 values and FP32 scales, for [`Operand::scaled`](crate::Operand::scaled).
///
/// A block whose largest magnitude is `amax` gets `scale = max(amax, 1e-4) / 448` and the values
/// `x * (1 / scale)`, rounded to nearest. A block that holds a NaN or an infinity gets NaN for its
/// scale and all its values. Every device gives the same bits.
///
/// ```
/// use ferrogemm::{Block, E4M3, Quantize, Stream, Tensor, TensorMut};
///
/// let x = [896.0_f32, -3.0, 7.0, 1.0];
/// let (mut values, mut scales) = ([E4M3::default(); 4], [0.0_f32; 2]);
/// Quantize::new(Tensor::from_slice(&x, &[2, 2])?, Block::PerToken).run(
///     &Stream::cpu(),
///     TensorMut::from_slice(&mut values, &[2, 2])?,
///     TensorMut::from_slice(&mut scales, &Block::PerToken.scale_shape(2, 2))?,
/// )?;
/// assert_eq!(values.map(E4M3::to_f32), [448.0, -1.5, 448.0, 64.0]);
/// assert_eq!(scales, [2.0, 1.0 / 64.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Quantize<'a> {
    x: Tensor<'a>,
    block: Block,
    power_of_two_scales: bool,
}

impl<'a> Quantize<'a> {
    /// `x` is `[rows, cols]` or `[batch, rows, cols]` in BF16, FP16 or FP32, in any strides.
    pub fn new(x: Tensor<'a>, block: Block) -> Self {
        Self { x, block, power_of_two_scales: false }
    }

    /// Whether to round each scale up to a power of two. Off by default.
    pub fn power_of_two_scales(self, power_of_two_scales: bool) -> Self {
        Self { power_of_two_scales, ..self }
    }

    /// Fills `values`, which has `x`'s shape, and `scales`, which has `x`'s batch axis, if any,
    /// and then [`Block::scale_shape`]. Both may have any strides.
    pub fn run(&self, stream: &Stream, values: TensorMut<'_>, scales: TensorMut<'_>) -> Result<()> {
        let job = self.validate(&values.as_tensor(), &scales.as_tensor(), stream.device())?;
        if scales.as_tensor().layout().is_empty() {
            return Ok(());
        }
        // SAFETY: the job describes borrowed views on the stream's device.
        unsafe {
            match stream.queue() {
                Some(queue) => launch::cast::run(queue, &plan(&job, stream.settings())?)?,
                None => cpu::quantize::quantize(&job),
            }
        }
        Ok(())
    }

    fn validate(
        &self,
        values: &Tensor<'_>,
        scales: &Tensor<'_>,
        device: Device,
    ) -> Result<Quantization> {
        let x = &self.x;
        check::input("x", x, device, check::FLOATS)?;
        let shape @ [batch, rows, cols] = check::matrix_stack("x", x)?;
        check::output("values", values, device, &[DType::E4M3])?;
        check::shape("values", values, x.shape())?;
        let [scale_rows, scale_cols] = self.block.scale_shape(rows, cols);
        check::output("scales", scales, device, &[DType::F32])?;
        check::shape("scales", scales, &[batch, scale_rows, scale_cols][3 - x.shape().len()..])?;
        check::disjoint("values", values, &[("x", Some(x))])?;
        check::disjoint("scales", scales, &[("x", Some(x)), ("values", Some(values))])?;
        Ok(Quantization {
            shape,
            x: Matrices::of(x),
            values: Matrices::of(values),
            scales: Matrices::of(scales),
            block: self.block,
            power_of_two_scales: self.power_of_two_scales,
        })
    }
}

/// A validated [`Quantize`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Quantization {
    /// Batch, rows and columns.
    pub shape: [usize; 3],
    pub x: Matrices,
    pub values: Matrices,
    pub scales: Matrices,
    pub block: Block,
    pub power_of_two_scales: bool,
}

impl Quantization {
    /// The same work with rows and columns exchanged. Whole-row blocks have no such form.
    pub fn transposed(&self) -> Self {
        let [batch, rows, cols] = self.shape;
        let block = match self.block {
            Block::PerToken => Block::PerChannel,
            Block::PerChannel => Block::PerToken,
            Block::PerBlock => Block::PerBlock,
            Block::PerRow => return *self,
        };
        let [x, values, scales] = [self.x, self.values, self.scales].map(Matrices::transposed);
        Self { shape: [batch, cols, rows], x, values, scales, block, ..*self }
    }
}
