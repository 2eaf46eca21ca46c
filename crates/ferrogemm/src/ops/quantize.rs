//! From wide floats to FP8 or FP4 values with a scale for each block.

use super::check;
use super::matrices::Matrices;
use super::microscale::{Microscaling, ScaleRule};
use super::operand::{SCALE_BLOCK, values_per_element};
use super::scales::{self, MX_BLOCK, NV_BLOCK};
use crate::{DType, Device, Error, Result, Stream, Tensor, TensorMut, cpu, launch, plan};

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
    /// 1x32 with E8M0 scales: MXFP8 if the values are E4M3 or E5M2, and MXFP4 if they are U8.
    Mx,
    /// 1x16 with E4M3 scales and U8 values: NVFP4.
    Nv,
}

impl Block {
    /// The shape of the scales of one `[rows, cols]` matrix.
    pub const fn scale_shape(self, rows: usize, cols: usize) -> [usize; 2] {
        match self {
            Self::PerToken => [rows, cols.div_ceil(SCALE_BLOCK)],
            Self::PerChannel => [rows.div_ceil(SCALE_BLOCK), cols],
            Self::PerBlock => [rows.div_ceil(SCALE_BLOCK), cols.div_ceil(SCALE_BLOCK)],
            Self::PerRow => [rows, 1],
            Self::Mx => [rows, cols.div_ceil(MX_BLOCK)],
            Self::Nv => [rows, cols.div_ceil(NV_BLOCK)],
        }
    }

    /// The types that the values may have, and those of the scales.
    fn dtypes(self) -> [&'static [DType]; 2] {
        match self {
            Self::Mx => [&[DType::E4M3, DType::E5M2, DType::U8], &[DType::E8M0, DType::U8]],
            Self::Nv => [&[DType::U8], &[DType::E4M3]],
            _ => [&[DType::E4M3], &[DType::F32]],
        }
    }
}

/// Splits `x` into values and scales, for [`Operand::scaled`](crate::Operand::scaled).
///
/// [`Block::Mx`] follows a [`ScaleRule`], and [`TensorScale`](crate::TensorScale) shows NVFP4. The
/// other blocks have E4M3 values and FP32 scales.
///
/// Such a block whose largest magnitude is `amax` gets `scale = max(amax, 1e-4) / 448` and the values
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
    scale_rule: Option<ScaleRule>,
    tensor_scale: Option<Tensor<'a>>,
}

impl<'a> Quantize<'a> {
    /// `x` is `[rows, cols]` or `[batch, rows, cols]` in BF16, FP16 or FP32, in any strides.
    pub fn new(x: Tensor<'a>, block: Block) -> Self {
        Self { x, block, power_of_two_scales: false, scale_rule: None, tensor_scale: None }
    }

    /// Whether to round each FP32 scale up to a power of two. Off by default.
    pub fn power_of_two_scales(self, power_of_two_scales: bool) -> Self {
        Self { power_of_two_scales, ..self }
    }

    /// Chooses the scales of [`Block::Mx`].
    pub fn scale_rule(self, rule: ScaleRule) -> Self {
        Self { scale_rule: Some(rule), ..self }
    }

    /// The FP32 factor of [`Block::Nv`] that will multiply all scales: a scalar, or one for each
    /// matrix of a stack. One by default.
    pub fn tensor_scale(self, scale: Tensor<'a>) -> Self {
        Self { tensor_scale: Some(scale), ..self }
    }

    /// Fills `values`, which has `x`'s shape, or half its columns for pairs of FP4, and `scales`,
    /// which has `x`'s batch axis, if any, and then [`Block::scale_shape`]. Both may have any strides.
    pub fn run(&self, stream: &Stream, values: TensorMut<'_>, scales: TensorMut<'_>) -> Result<()> {
        let (job, tensor_scale) =
            self.validate(&values.as_tensor(), &scales.as_tensor(), stream.device())?;
        if scales.as_tensor().layout().is_empty() {
            return Ok(());
        }
        let microscaling = matches!(self.block, Block::Mx | Block::Nv).then(|| {
            let Quantization { shape, x, values, scales, .. } = job;
            let scales = Matrices { dtype: self.block.dtypes()[1][0], ..scales };
            let rule = self.scale_rule.unwrap_or_default();
            Microscaling { shape, x, values, scales, rule, tensor_scale }
        });
        let settings = stream.settings();
        // SAFETY: the job describes borrowed views on the stream's device.
        unsafe {
            match (stream.queue(), microscaling) {
                (Some(queue), None) => {
                    launch::cast::run(queue, &plan::quantize::plan(&job, settings)?)?
                }
                (Some(queue), Some(job)) => {
                    launch::cast::run(queue, &plan::microscale::plan(&job, settings)?)?;
                }
                (None, None) => cpu::quantize::quantize(&job),
                (None, Some(job)) => cpu::microscale::quantize(&job),
            }
        }
        Ok(())
    }

    /// Fails as [`Quantize::run`] would for these arguments, and does no work.
    #[doc(hidden)]
    pub fn check(
        &self,
        stream: &Stream,
        values: TensorMut<'_>,
        scales: TensorMut<'_>,
    ) -> Result<()> {
        self.validate(&values.as_tensor(), &scales.as_tensor(), stream.device()).map(drop)
    }

    fn check_options(&self) -> Result<()> {
        let (is_mx, is_nv) = (self.block == Block::Mx, self.block == Block::Nv);
        let misplaced = [
            ("power_of_two", "block FP8", self.power_of_two_scales && (is_mx || is_nv)),
            ("scale_rule", "the MX formats", self.scale_rule.is_some() && !is_mx),
            ("tensor_scale", "NVFP4", self.tensor_scale.is_some() && !is_nv),
        ];
        match misplaced.iter().find(|option| option.2) {
            Some((name, formats, _)) => {
                Err(Error::invalid(name, format!("none except for {formats}"), "a value"))
            }
            None => Ok(()),
        }
    }

    fn validate(
        &self,
        values: &Tensor<'_>,
        scales: &Tensor<'_>,
        device: Device,
    ) -> Result<(Quantization, Option<Matrices>)> {
        let x = &self.x;
        check::input("x", x, device, check::FLOATS)?;
        let shape @ [batch, rows, cols] = check::matrix_stack("x", x)?;
        let first_axis = 3 - x.shape().len();
        self.check_options()?;
        let [value_types, scale_types] = self.block.dtypes();
        check::output("values", values, device, value_types)?;
        let per_element = values_per_element(values.dtype());
        if !cols.is_multiple_of(per_element) {
            return Err(check::wrong_shape("x", "an even number of columns, for pairs of FP4", x));
        }
        check::shape("values", values, &[batch, rows, cols / per_element][first_axis..])?;
        let [scale_rows, scale_cols] = self.block.scale_shape(rows, cols);
        check::output("scales", scales, device, scale_types)?;
        check::shape("scales", scales, &[batch, scale_rows, scale_cols][first_axis..])?;
        let inputs = [("x", Some(x)), ("tensor_scale", self.tensor_scale.as_ref())];
        check::disjoint("values", values, &inputs)?;
        check::disjoint("scales", scales, &[inputs[0], inputs[1], ("values", Some(values))])?;
        let tensor_scale = (self.tensor_scale.as_ref())
            .map(|scale| scales::tensor_scale(scale, &shape[first_axis..1], device));
        let job = Quantization {
            shape,
            x: Matrices::of(x),
            values: Matrices::of(values),
            scales: Matrices::of(scales),
            block: self.block,
            power_of_two_scales: self.power_of_two_scales,
        };
        Ok((job, tensor_scale.transpose()?))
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
    /// The same work with rows and columns exchanged. Only blocks of 128 have such a form.
    pub fn transposed(&self) -> Self {
        let [batch, rows, cols] = self.shape;
        let block = match self.block {
            Block::PerToken => Block::PerChannel,
            Block::PerChannel => Block::PerToken,
            Block::PerBlock => Block::PerBlock,
            Block::PerRow | Block::Mx | Block::Nv => return *self,
        };
        let [x, values, scales] = [self.x, self.values, self.scales].map(Matrices::transposed);
        Self { shape: [batch, cols, rows], x, values, scales, block, ..*self }
    }
}
