//! From FP8, FP4 or INT4 values and their scales back to BF16, FP16 or FP32.

mod cpu;
pub(crate) mod gpu;
pub(crate) mod sample;

use crate::cuda::queue::Queue;
use crate::format::{Factor, Role, Scales};
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Operand, Result, Settings, Stream, Tensor, TensorMut};

/// `out = values * scales`, multiplied in FP32 and then rounded to the output's type. INT4's
/// values are its codes less their zero points.
///
/// ```
/// use ferrogemm::{Dequantize, E4M3, Operand, Stream, Tensor, TensorMut};
///
/// let (values, scales) = ([1.0, 2.0, 3.0, 4.0].map(E4M3::from_f32), [0.5_f32, 10.0]);
/// let operand =
///     Operand::scaled(Tensor::from_slice(&values, &[2, 2])?, Tensor::from_slice(&scales, &[2, 1])?);
/// let mut out = [0.0_f32; 4];
/// Dequantize::new(operand).run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[2, 2])?)?;
/// assert_eq!(out, [0.5, 1.0, 30.0, 40.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dequantize<'a> {
    operand: Operand<'a>,
}

impl<'a> Dequantize<'a> {
    /// The values are `[rows, cols]` or `[batch, rows, cols]`. Along each axis of a matrix the
    /// scales have one entry for each index, for each 128, or one in all; a scalar serves too.
    ///
    /// The other [formats](Operand::scaled) run their blocks, and their pairs of FP4, along the last
    /// axis. They run down the columns after [`Operand::t`], if only the columns have a scale each,
    /// or if a [stated format](Operand::with_format) says so.
    pub fn new(operand: Operand<'a>) -> Self {
        Self { operand }
    }

    /// The shape of the result: that of the values, with pairs of FP4 or INT4 unpacked.
    pub fn shape(&self) -> Vec<usize> {
        let (values, mut shape) = (self.operand.values, self.operand.values.shape().to_vec());
        if let Some(axis) =
            values.shape().len().checked_sub(self.operand.own_role().order([2, 1])[1])
        {
            shape[axis] = shape[axis].saturating_mul(self.operand.values_per_element());
        }
        shape
    }

    /// Fills `out`, which has that shape, in BF16, FP16 or FP32 and in any strides.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }
}

impl Operation<1> for Dequantize<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        Ok([Output { dtype: DType::BF16, shape: self.shape() }])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        let (factor, role, shape @ [batch, lines, len]) = Factor::alone(&self.operand, device)?;
        let [rows, cols] = role.order([lines, len]);
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &[batch, rows, cols][3 - self.operand.values.shape().len()..])?;
        self.operand.check_disjoint(Role::ALONE, out)?;
        let scales = factor.scales.expect("a factor of one-byte elements has scales");
        Ok(Dequantization {
            shape,
            values: factor.values,
            scales,
            out: role.orient(Matrices::of(out)),
        })
    }
}

/// A validated [`Dequantize`], whose pairs of FP4 or INT4 lie along the rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dequantization {
    /// Batch, rows and columns of the result.
    pub shape: [usize; 3],
    pub values: Matrices,
    pub scales: Scales,
    pub out: Matrices,
}

impl Job for Dequantization {
    fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) };
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::plan(self, settings)?.enqueue(queue) }
    }
}
