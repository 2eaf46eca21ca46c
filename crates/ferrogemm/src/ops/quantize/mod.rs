//! From BF16, FP16 or FP32 to FP8, FP4 or INT4 values with a scale for each block.

mod block_fp8;
mod int4;
mod job;
mod microscale;
mod packed;
pub(crate) mod sample;
mod tensor_scale;

pub(crate) use block_fp8::cpu::block_scale;
pub(crate) use job::Quantization;
pub(crate) use microscale::cpu::mx_scale;
pub use packed::{QuantizePacked, WordOrder};
pub use tensor_scale::TensorScale;

use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Format, Result, Stream, Tensor, TensorMut, format};

/// Keeps the scale of an all-zero block invertible.
const SMALLEST_AMAX: f32 = 1e-4;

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
    /// 1x32 with E8M0 scales: MXFP8 if the values are E4M3 or E5M2, and MXFP4 if they are FP4.
    Mx,
    /// 1x16 with E4M3 scales and FP4 values: NVFP4.
    Nv,
}

impl Block {
    /// The shape of the scales of one `[rows, cols]` matrix.
    pub const fn scale_shape(self, rows: usize, cols: usize) -> [usize; 2] {
        self.formats()[0].scale_shape(rows, cols)
    }

    /// The formats with such blocks, among which the type of the values chooses.
    const fn formats(self) -> &'static [Format] {
        match self {
            Self::PerToken => &[Format::FP8_TOKEN],
            Self::PerChannel => &[Format::FP8_CHANNEL],
            Self::PerBlock => &[Format::FP8_BLOCK],
            Self::PerRow => &[Format::FP8_ROW],
            Self::Mx => &[Format::MXFP8, Format::MXFP8_E5M2, Format::MXFP4],
            Self::Nv => &[Format::NVFP4],
        }
    }
}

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

/// Splits `x` into values and scales, for [`Operand::scaled`](crate::Operand::scaled).
///
/// [`Block::Mx`] follows a [`ScaleRule`], and [`TensorScale`] shows NVFP4. The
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
    target: Target,
    power_of_two_scales: bool,
    scale_rule: Option<ScaleRule>,
    tensor_scale: Option<Tensor<'a>>,
}

#[derive(Clone, Copy, Debug)]
enum Target {
    Blocks(Block),
    Format(Format),
}

impl<'a> Quantize<'a> {
    /// `x` is `[rows, cols]` or `[batch, rows, cols]` in BF16, FP16 or FP32, in any strides.
    pub fn new(x: Tensor<'a>, block: Block) -> Self {
        Self { target: Target::Blocks(block), ..Self::to(x, Format::FP8_TOKEN) }
    }

    /// As [`Quantize::new`], to one of the formats that [`Format`] has constants for, or to any INT4.
    ///
    /// INT4 rounds to nearest. Its scale is `amax / 7.5`, or with zero points a fifteenth of the
    /// range that holds a group and zero.
    pub fn to(x: Tensor<'a>, format: Format) -> Self {
        let target = Target::Format(format);
        Self { x, target, power_of_two_scales: false, scale_rule: None, tensor_scale: None }
    }

    /// As a product quantizes its activations.
    pub(crate) fn of_activations(x: Tensor<'a>, format: Format) -> Result<Self> {
        match format {
            Format::FP8_TOKEN => Ok(Self::to(x, format)),
            Format::MXFP8 => Ok(Self::to(x, format).scale_rule(ScaleRule::Ceil)),
            _ => Err(Error::unsupported("format", "token or mxfp8", format)),
        }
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
    /// matrix of a stack. One by default, but see [`Quantize::run_with_tensor_scale`].
    pub fn tensor_scale(self, scale: Tensor<'a>) -> Self {
        Self { tensor_scale: Some(scale), ..self }
    }

    /// Fills `values`, which has `x`'s shape, or half its columns for pairs of FP4 or INT4, and `scales`,
    /// which has `x`'s batch axis, if any, and then [`Format::scale_shape`]. Both may have any
    /// strides. Such pairs and E8M0 scales may be typed as U8.
    pub fn run(&self, stream: &Stream, values: TensorMut<'_>, scales: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [values, scales])
    }

    /// For NVFP4: first finds the [`TensorScale`] and writes it too, in place of being given one.
    pub fn run_with_tensor_scale(
        &self,
        stream: &Stream,
        values: TensorMut<'_>,
        scales: TensorMut<'_>,
        tensor_scale: TensorMut<'_>,
    ) -> Result<()> {
        self.dispatch(stream, [values, scales, tensor_scale])
    }

    /// For INT4 with zero points, which are U8 in the shape of the scales.
    pub fn run_with_zero_points(
        &self,
        stream: &Stream,
        values: TensorMut<'_>,
        scales: TensorMut<'_>,
        zero_points: TensorMut<'_>,
    ) -> Result<()> {
        if !self.makes_zero_points() {
            let expected = format!("none, for {}", self.formats()[0]);
            return Err(Error::invalid("zero_points", expected, "a tensor"));
        }
        self.dispatch(stream, [values, scales, zero_points])
    }

    fn makes_zero_points(&self) -> bool {
        self.formats()[0].has_zero_points()
    }

    /// Whether a caller that can take a tensor scale should be handed one.
    #[doc(hidden)]
    pub fn finds_tensor_scale(&self) -> bool {
        self.formats()[0].takes_tensor_scale() && self.tensor_scale.is_none()
    }

    fn formats(&self) -> &[Format] {
        match &self.target {
            Target::Blocks(block) => block.formats(),
            Target::Format(format) => std::slice::from_ref(format),
        }
    }

    /// The first of the formats, if there is a kernel for it and the options suit it.
    fn usual_format(&self) -> Result<Format> {
        let format = self.formats()[0];
        if !format.is_named() {
            return Err(Error::Unsupported(format!("format: no kernel quantizes to {format}")));
        }
        let misplaced = [
            ("power_of_two", "block FP8", self.power_of_two_scales && format.scale() != DType::F32),
            (
                "scale_rule",
                "the MX formats",
                self.scale_rule.is_some() && format.scale() != DType::E8M0,
            ),
            ("tensor_scale", "NVFP4", self.tensor_scale.is_some() && !format.takes_tensor_scale()),
        ];
        match misplaced.iter().find(|option| option.2) {
            Some((name, formats, _)) => {
                Err(Error::invalid(name, format!("none except for {formats}"), "a value"))
            }
            None => Ok(format),
        }
    }

    pub(crate) fn job(
        &self,
        values: &Tensor<'_>,
        scales: &Tensor<'_>,
        zero_points: Option<&Tensor<'_>>,
        device: Device,
    ) -> Result<Quantization> {
        let x = &self.x;
        check::input("x", x, device, check::FLOATS)?;
        let shape @ [batch, rows, cols] = check::matrix_stack("x", x)?;
        let first_axis = 3 - x.shape().len();
        let usual = self.usual_format()?;
        let value_types = match self.formats() {
            [only] => storage_types(only.element()),
            _ => &[DType::E4M3, DType::E5M2, DType::U8, DType::E2M1x2],
        };
        check::output("values", values, device, value_types)?;
        let is_stored = |format: &Format| storage_types(format.element()).contains(&values.dtype());
        let format = self.formats().iter().copied().find(is_stored).unwrap_or(usual);
        let element = format.element();
        if !cols.is_multiple_of(element.values_per_element()) {
            return Err(check::wrong_shape(
                "x",
                "an even number of columns, for pairs of FP4 or INT4",
                x,
            ));
        }
        let stacked = |[rows, cols]: [usize; 2]| [batch, rows, cols];
        check::shape("values", values, &stacked(format.value_shape(rows, cols))[first_axis..])?;
        check::output("scales", scales, device, storage_types(format.scale()))?;
        check::shape("scales", scales, &stacked(format.scale_shape(rows, cols))[first_axis..])?;
        let inputs = [("x", Some(x)), ("tensor_scale", self.tensor_scale.as_ref())];
        check::disjoint("values", values, &inputs)?;
        check::disjoint("scales", scales, &[inputs[0], inputs[1], ("values", Some(values))])?;
        match zero_points {
            Some(bytes) => {
                check::output("zero_points", bytes, device, &[DType::U8])?;
                check::shape("zero_points", bytes, scales.shape())?;
                let others = [inputs[0], ("values", Some(values)), ("scales", Some(scales))];
                check::disjoint("zero_points", bytes, &others)?;
            }
            None if format.has_zero_points() => {
                return Err(Error::invalid(
                    "zero_points",
                    format!("a tensor, for {format}"),
                    "none",
                ));
            }
            None => {}
        }
        let tensor_scale = (self.tensor_scale.as_ref())
            .map(|scale| format::tensor_scale(scale, &shape[first_axis..1], device));
        Ok(Quantization {
            shape,
            format,
            x: Matrices::of(x),
            values: Matrices::of(&values.bytes_as(element)),
            scales: Matrices::of(&scales.bytes_as(format.scale())),
            power_of_two_scales: self.power_of_two_scales,
            rule: self.scale_rule.unwrap_or_default(),
            tensor_scale: tensor_scale.transpose()?,
            zero_points: zero_points.map(Matrices::of),
            word_order: None,
        })
    }
}

/// The types of the tensors that may hold `dtype`. Few libraries have those that U8 stands in for.
fn storage_types(dtype: DType) -> &'static [DType] {
    match dtype {
        DType::E2M1x2 => &[DType::U8, DType::E2M1x2],
        DType::I4x2 => &[DType::U8, DType::I4x2],
        DType::BF16 => &[DType::BF16],
        DType::F16 => &[DType::F16],
        DType::E8M0 => &[DType::E8M0, DType::U8],
        DType::E4M3 => &[DType::E4M3],
        DType::E5M2 => &[DType::E5M2],
        _ => &[DType::F32],
    }
}

impl Operation<2> for Quantize<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        let [.., rows, cols] = check::matrix_stack("x", &self.x)?;
        let (format, batch) = (self.usual_format()?, &self.x.shape()[..self.x.shape().len() - 2]);
        Ok([
            Output::new(format.element(), &[batch, &format.value_shape(rows, cols)].concat()),
            Output::new(format.scale(), &[batch, &format.scale_shape(rows, cols)].concat()),
        ])
    }

    fn validate(&self, [values, scales]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        self.job(values, scales, None, device)
    }
}

/// With the zero points if the format has them, and otherwise with the tensor scale.
impl Operation<3> for Quantize<'_> {
    fn outputs(&self) -> Result<[Output; 3]> {
        let [values, scales] = Operation::<2>::outputs(self)?;
        let [third] = match self.makes_zero_points() {
            true => [Output::new(DType::U8, &scales.shape)],
            false => TensorScale::new(self.x).outputs()?,
        };
        Ok([values, scales, third])
    }

    fn validate(
        &self,
        [values, scales, found]: [&Tensor<'_>; 3],
        device: Device,
    ) -> Result<impl Job> {
        if self.makes_zero_points() {
            return Ok((None, self.job(values, scales, Some(found), device)?));
        }
        if self.tensor_scale.is_some() {
            return Err(Error::invalid(
                "tensor_scale",
                "none, since it is to be found",
                "a tensor",
            ));
        }
        let quantization =
            Quantize { tensor_scale: Some(*found), ..*self }.job(values, scales, None, device)?;
        Ok((Some(TensorScale::new(self.x).job(found, device)?), quantization))
    }
}
