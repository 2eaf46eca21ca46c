//! From FP8 values and their scales back to wide floats.

use super::check;
use super::matrices::Matrices;
use super::operand::{Operand, SCALE_BLOCK};
use crate::plan::dequantize::plan;
use crate::{DType, Device, Error, Result, Stream, Tensor, TensorMut, cpu, launch};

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
    pub fn new(operand: Operand<'a>) -> Self {
        Self { operand }
    }

    /// Fills `out`, which has the values' shape, in BF16, FP16 or FP32 and in any strides.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        let job = self.validate(&out.as_tensor(), stream.device())?;
        if job.shape.contains(&0) {
            return Ok(());
        }
        // SAFETY: the job describes borrowed views on the stream's device.
        unsafe {
            match stream.queue() {
                Some(queue) => launch::cast::run(queue, &plan(&job, stream.settings())?)?,
                None => cpu::quantize::dequantize(&job),
            }
        }
        Ok(())
    }

    fn validate(&self, out: &Tensor<'_>, device: Device) -> Result<Dequantization> {
        let values = &self.operand.values;
        check::input("values", values, device, &[DType::E4M3])?;
        let shape = check::matrix_stack("values", values)?;
        let Some(scales) = &self.operand.scales else {
            return Err(Error::invalid("scales", "scales for e4m3 values", "none"));
        };
        check::input("scales", scales, device, &[DType::F32])?;
        let values_per_scale =
            values_per_scale(values.shape(), scales.shape()).ok_or_else(|| {
                let expected = format!(
                    "a scalar, or one entry for each index, for each {SCALE_BLOCK} or in all along \
                 the last two axes of {:?}",
                    values.shape()
                );
                check::wrong_shape("scales", expected, scales)
            })?;
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, values.shape())?;
        check::disjoint("out", out, &[("values", Some(values)), ("scales", Some(scales))])?;
        let [values, scales, out] = [values, scales, out].map(Matrices::of);
        Ok(Dequantization { shape, values, scales, out, values_per_scale })
    }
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

/// A validated [`Dequantize`].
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
