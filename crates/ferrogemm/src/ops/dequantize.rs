//! From FP8 or FP4 values and their scales back to wide floats.

use super::check;
use super::matrices::Matrices;
use super::operand::{Factor, Operand, Role, SCALE_BLOCK};
use crate::{DType, Device, Error, Result, Stream, Tensor, TensorMut, cpu, launch, plan};

/// `out = values * scales`, multiplied in FP32 and then rounded to the output's type.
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
    /// axis. They run down the columns if only those have a scale each, as after [`Operand::t`].
    pub fn new(operand: Operand<'a>) -> Self {
        Self { operand }
    }

    /// The shape of the result: that of the values, with pairs of FP4 unpacked.
    pub fn shape(&self) -> Vec<usize> {
        let (values, mut shape) = (self.operand.values, self.operand.values.shape().to_vec());
        if let Some(axis) = values.shape().len().checked_sub(self.role().order([2, 1])[1]) {
            shape[axis] = shape[axis].saturating_mul(self.operand.values_per_element());
        }
        shape
    }

    /// Fills `out`, which has that shape, in BF16, FP16 or FP32 and in any strides.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        let job = self.validate(&out.as_tensor(), stream.device())?;
        if out.as_tensor().layout().is_empty() {
            return Ok(());
        }
        let settings = stream.settings();
        // SAFETY: the job describes borrowed views on the stream's device.
        unsafe {
            match (stream.queue(), job) {
                (Some(queue), Job::BlockFp8(job)) => {
                    launch::cast::run(queue, &plan::dequantize::plan(&job, settings)?)?;
                }
                (Some(queue), Job::Other(job)) => {
                    launch::cast::run(queue, &plan::decode::plan(&job, settings)?)?;
                }
                (None, Job::BlockFp8(job)) => cpu::quantize::dequantize(&job),
                (None, Job::Other(job)) => cpu::decode::run(&job),
            }
        }
        Ok(())
    }

    /// The operand as a factor whose K is the axis of its blocks.
    fn role(&self) -> Role {
        let scales = self.operand.scales.as_ref().map_or(&[][..], Tensor::shape);
        let runs_down = match (self.operand.values.shape(), scales) {
            // A single row of FP4 pairs has as many rows as its scales.
            ([.., 1, cols], [.., 1, across]) => across == cols && *cols > 1,
            ([.., rows, cols], [.., down, across]) => down != rows && across == cols,
            _ => false,
        };
        Role { values: "values", scales: "scales", k_is_last: !runs_down }
    }

    fn validate(&self, out: &Tensor<'_>, device: Device) -> Result<Job> {
        let Operand { values, scales, tensor_scale, .. } = &self.operand;
        check::input("values", values, device, &[DType::E4M3, DType::E5M2, DType::U8])?;
        let shape @ [batch, rows, cols] = check::matrix_stack("values", values)?;
        let Some(scales) = scales else {
            let expected = format!("scales for {} values", values.dtype());
            return Err(Error::invalid("scales", expected, "none"));
        };
        let is_fp8 = (values.dtype(), scales.dtype()) == (DType::E4M3, DType::F32);
        let (job, shape) = match values_per_scale(values.shape(), scales.shape()) {
            Some(values_per_scale) if is_fp8 => {
                check::input("scales", scales, device, &[DType::F32])?;
                self.operand.refuse_tensor_scale()?;
                let [values, scales, out] = [values, scales, out].map(Matrices::of);
                let job = Dequantization { shape, values, scales, out, values_per_scale };
                (Job::BlockFp8(job), shape)
            }
            _ => {
                let role = self.role();
                let factor = Factor::of_any_format(&self.operand, role, device)?;
                let [lines, len] = role.order([rows, cols]);
                let len = len * self.operand.values_per_element();
                let [rows, cols] = role.order([lines, len]);
                let out = role.orient(Matrices::of(out));
                (
                    Job::Other(Decoding { shape: [batch, lines, len], factor, out }),
                    [batch, rows, cols],
                )
            }
        };
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &shape[3 - values.shape().len()..])?;
        let inputs = [
            ("values", Some(values)),
            ("scales", Some(scales)),
            ("tensor_scale", tensor_scale.as_ref()),
        ];
        check::disjoint("out", out, &inputs)?;
        Ok(job)
    }
}

enum Job {
    BlockFp8(Dequantization),
    Other(Decoding),
}

/// A validated [`Dequantize`] of any format, whose blocks run along the rows.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Decoding {
    /// Batch, rows and columns of the result.
    pub shape: [usize; 3],
    pub factor: Factor,
    pub out: Matrices,
}

fn values_per_scale(values: &[usize], scales: &[usize]) -> Option<[usize; 2]> {
    if scales.len() <= values.len() && scales.iter().all(|&size| size == 1) {
        return Some([SCALE_BLOCK; 2]);
    }
    let (batch, &[rows, cols]) = values.split_last_chunk()?;
    let &[scale_rows, scale_cols] = scales.strip_prefix(batch)? else { return None };
    let step = |size: usize, entries: usize| {
        let blocked = entries == 1 || entries == size.div_ceil(SCALE_BLOCK);
        if blocked { Some(SCALE_BLOCK) } else { (entries == size).then_some(1) }
    };
    Some([step(rows, scale_rows)?, step(cols, scale_cols)?])
}

/// A validated [`Dequantize`] of block FP8.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dequantization {
    /// Batch, rows and columns.
    pub shape: [usize; 3],
    pub values: Matrices,
    pub scales: Matrices,
    pub out: Matrices,
    /// 1 or 128, along rows and along columns. A stride of zero makes one entry serve a whole axis.
    pub values_per_scale: [usize; 2],
}

impl Dequantization {
    /// The same work with rows and columns exchanged.
    pub fn transposed(&self) -> Self {
        let ([batch, rows, cols], [down, across]) = (self.shape, self.values_per_scale);
        let [values, scales, out] = [self.values, self.scales, self.out].map(Matrices::transposed);
        Self { shape: [batch, cols, rows], values, scales, out, values_per_scale: [across, down] }
    }
}
