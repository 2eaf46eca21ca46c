//! NVFP4's scale for a whole matrix.

mod cpu;
pub(super) mod gpu;

use crate::cuda::queue::Queue;
use crate::format::tensor_scale;
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Result, Settings, Stream, Tensor, TensorMut};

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
        self.dispatch(stream, [out])
    }

    pub(super) fn job(&self, out: &Tensor<'_>, device: Device) -> Result<ScaleSearch> {
        check::input("x", &self.x, device, check::FLOATS)?;
        let shape = check::matrix_stack("x", &self.x)?;
        let batch = &self.x.shape()[..self.x.shape().len() - 2];
        check::output("tensor_scale", out, device, &[DType::F32])?;
        check::shape("tensor_scale", out, batch)?;
        check::disjoint("tensor_scale", out, &[("x", Some(&self.x))])?;
        Ok(ScaleSearch { shape, x: Matrices::of(&self.x), out: tensor_scale(out, batch, device)? })
    }
}

impl Operation<1> for TensorScale<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        check::matrix_stack("x", &self.x)?;
        Ok([Output::new(DType::F32, &self.x.shape()[..self.x.shape().len() - 2])])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(out, device)
    }
}

/// A validated [`TensorScale`].
#[derive(Clone, Copy, Debug)]
pub(super) struct ScaleSearch {
    /// Batch, rows and columns.
    shape: [usize; 3],
    x: Matrices,
    out: Matrices,
}

impl Job for ScaleSearch {
    fn is_empty(&self) -> bool {
        self.shape[0] == 0
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self.shape, &self.x, &self.out) };
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::run(queue, settings, self.shape, self.x, self.out) }
    }
}
