//! The MX formats and NVFP4: what [`Quantize`](crate::Quantize) does for their blocks.

use super::check;
use super::matrices::Matrices;
use super::scales::{MX_BLOCK, NV_BLOCK};
use crate::{DType, Device, Result, Stream, Tensor, TensorMut, cpu, launch};

/// How the largest magnitude of an MX block, `amax`, gives its power-of-two scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleRule {
    /// The OCP standard's: `amax` lands in the element type's highest binade, and saturates if it
    /// is past the largest element.
    #[default]
    Floor,
    /// cuBLAS's: the smallest scale under which nothing saturates.
    Ceil,
}

/// Finds NVFP4's scale for a whole matrix: its largest finite magnitude over 448 * 6.
///
/// ```
/// use ferrogemm::{Block, E4M3, Quantize, Stream, Tensor, TensorMut, TensorScale};
///
/// let (x, stream) = ([5376.0_f32, -896.0], Stream::cpu());
/// let x = Tensor::from_slice(&x, &[1, 2])?;
/// let (mut values, mut scales, mut tensor_scale) = ([0_u8], [E4M3::default()], [0.0_f32]);
/// TensorScale::new(x).run(&stream, TensorMut::from_slice(&mut tensor_scale, &[])?)?;
/// Quantize::new(x, Block::Nv).tensor_scale(Tensor::from_slice(&tensor_scale, &[])?).run(
///     &stream,
///     TensorMut::from_slice(&mut values, &[1, 1])?,
///     TensorMut::from_slice(&mut scales, &[1, 1])?,
/// )?;
/// assert_eq!((values, scales, tensor_scale), ([0xa7], [E4M3::MAX], [2.0]));
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TensorScale<'a> {
    x: Tensor<'a>,
}

impl<'a> TensorScale<'a> {
    /// `x` is `[rows, cols]` or `[batch, rows, cols]` in BF16, FP16 or FP32, in any strides.
    pub fn new(x: Tensor<'a>) -> Self {
        Self { x }
    }

    /// Fills `out`, which is FP32 and a scalar or `[batch]`.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        let (shape, out) = self.validate(&out.as_tensor(), stream.device())?;
        if shape[0] == 0 {
            return Ok(());
        }
        let x = Matrices::of(&self.x);
        // SAFETY: both are borrowed views on the stream's device.
        unsafe {
            match stream.queue() {
                Some(queue) => {
                    launch::tensor_scale::run(queue, stream.settings(), shape, x, out)?;
                }
                None => cpu::microscale::tensor_scale(shape, &x, &out),
            }
        }
        Ok(())
    }

    fn validate(&self, out: &Tensor<'_>, device: Device) -> Result<([usize; 3], Matrices)> {
        check::input("x", &self.x, device, check::FLOATS)?;
        let shape = check::matrix_stack("x", &self.x)?;
        let batch = &self.x.shape()[..self.x.shape().len() - 2];
        check::output("tensor_scale", out, device, &[DType::F32])?;
        check::shape("tensor_scale", out, batch)?;
        check::disjoint("tensor_scale", out, &[("x", Some(&self.x))])?;
        Ok((shape, super::scales::tensor_scale(out, batch, device)?))
    }
}

/// A validated [`Quantize`](crate::Quantize) to blocks of 32 or 16.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Microscaling {
    /// Batch, rows and columns of `x`.
    pub shape: [usize; 3],
    pub x: Matrices,
    /// E4M3, E5M2, or U8 for pairs of FP4.
    pub values: Matrices,
    /// E8M0 or E4M3.
    pub scales: Matrices,
    pub rule: ScaleRule,
    pub tensor_scale: Option<Matrices>,
}

impl Microscaling {
    /// Values that share a scale.
    pub fn block(&self) -> usize {
        if self.scales.dtype == DType::E4M3 { NV_BLOCK } else { MX_BLOCK }
    }
}
