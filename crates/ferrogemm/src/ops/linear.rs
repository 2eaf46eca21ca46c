//! A linear layer: activations are quantized to suit the weight, then multiplied by it.

use super::check;
use super::gemm::Product;
use super::matrices::Matrices;
use super::operand::{Factor, Operand, Role};
use super::pack_scales::PER_WORD;
use crate::cpu::gemm::zeros;
use crate::cuda::scratch::Scratch;
use crate::{
    Block, DType, Device, Error, Gemm, Quantize, Result, ScaleRule, Stream, Tensor, TensorMut,
    launch,
};

const WEIGHT: Role = Role { values: "weight", scales: "weight's scales", k_is_last: true };
/// Rows of this many bytes need no copy before a GEMM.
const ROW_ALIGNMENT: usize = 16;

/// `out = x @ weight.T + bias`, with `x` quantized on the way. On a GPU that adds at most one
/// launch to those of [`Gemm`].
///
/// | Weight | What becomes of `x` |
/// |---|---|
/// | Block FP8 | [`Block::PerToken`] |
/// | MXFP8, or FP8 with any other scales | [`Block::Mx`] in E4M3, under [`ScaleRule::Ceil`] |
/// | MXFP4 or NVFP4 | Nothing. It is BF16 or FP16 |
/// | BF16 or FP16 | Nothing. It has the same type |
///
/// ```
/// use ferrogemm::{E4M3, Linear, Operand, Stream, Tensor, TensorMut};
///
/// let (values, scale) = ([1.0, 2.0, 3.0, 4.0].map(E4M3::from_f32), [0.5_f32]);
/// let weight = Operand::scaled(Tensor::from_slice(&values, &[2, 2])?, Tensor::from_slice(&scale, &[])?);
/// let mut out = [0.0_f32; 2];
/// Linear::new(Tensor::from_slice(&[448.0_f32, 16.0], &[1, 2])?, weight)
///     .run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[1, 2])?)?;
/// assert_eq!(out, [240.0, 704.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Linear<'a> {
    x: Tensor<'a>,
    weight: Operand<'a>,
    bias: Option<Tensor<'a>>,
}

impl<'a> Linear<'a> {
    /// `x` is `[M, K]` in BF16, FP16 or FP32, and `weight` is `[N, K]`, both in any strides.
    pub fn new(x: Tensor<'a>, weight: impl Into<Operand<'a>>) -> Self {
        Self { x, weight: weight.into(), bias: None }
    }

    /// Adds a BF16, FP16 or FP32 vector `[N]` to every row.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Computes into `out`, which is `[M, N]` in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        let device = stream.device();
        let (layer, block) = self.validate(&out.as_tensor(), device)?;
        let Some(block) = block else { return self.multiply(stream, self.x.into(), out) };
        if let Some(queue) = stream.queue()
            && block == Block::Mx
            && launch::linear::applies(queue, stream.settings(), &layer)
        {
            return launch::linear::run(queue, stream.settings(), &layer);
        }
        let shape @ [m, k] = [layer.m, layer.k];
        let grid @ [_, blocks] = block.scale_shape(m, k);
        let mut quantize = Quantize::new(self.x, block);
        // FP32 scales lie by column, since a GEMM fetches those of a tile's rows together.
        let (mut scale_type, mut scale_strides, mut room) = (DType::F32, [1, m], blocks);
        if block == Block::Mx {
            quantize = quantize.scale_rule(ScaleRule::Ceil);
            // Kernels fetch these a word at a time.
            room = blocks.next_multiple_of(PER_WORD);
            (scale_type, scale_strides) = (DType::E8M0, [room, 1]);
        }
        let row_bytes = k.next_multiple_of(ROW_ALIGNMENT);
        let bytes = m * (row_bytes + room * scale_type.size());
        let (on_gpu, mut on_host);
        let address = if let Some(queue) = stream.queue() {
            on_gpu = Scratch::new(queue, bytes)?;
            on_gpu.address()
        } else {
            on_host = zeros(bytes.div_ceil(size_of::<f32>()))?;
            on_host.as_mut_ptr() as u64
        };
        let view = |offset: usize, dtype, shape: [usize; 2], strides: [usize; 2]| {
            // SAFETY: the two views share out the scratch memory, which outlasts the work on it.
            unsafe {
                TensorMut::from_raw_parts(address + offset as u64, dtype, device, &shape, &strides)
            }
        };
        let mut values = view(0, DType::E4M3, shape, [row_bytes, 1])?;
        let mut scales = view(m * row_bytes, scale_type, grid, scale_strides)?;
        quantize.run(stream, values.reborrow(), scales.reborrow())?;
        self.multiply(stream, Operand::scaled(values.as_tensor(), scales.as_tensor()), out)
    }

    fn multiply(&self, stream: &Stream, x: Operand<'_>, out: TensorMut<'_>) -> Result<()> {
        let gemm = Gemm::new(x, self.weight.t());
        self.bias.map_or(gemm, |bias| gemm.bias(bias)).run(stream, out)
    }

    /// The product with `x` as it is, and the blocks to quantize that in, if any.
    fn validate(&self, out: &Tensor<'_>, device: Device) -> Result<(Product, Option<Block>)> {
        let (x, values) = (&self.x, &self.weight.values);
        check::input("x", x, device, check::FLOATS)?;
        let [m, k] = check::sizes("x", x, "[M, K]")?;
        let [n, stored_k] = check::sizes("weight", values, "[N, K]")?;
        let weight = Factor::of_any_format(&self.weight, WEIGHT, device)?;
        let features = stored_k * self.weight.values_per_element();
        if k != features {
            return Err(Error::invalid("x", format!("{features} features, as the weight has"), k));
        }
        let (block, x_types): (_, &[DType]) = match values.dtype() {
            DType::U8 => (None, &[DType::BF16, DType::F16]),
            dtype if weight.scales.is_none() => (None, &[dtype]),
            _ if weight.is_plain_or_block_fp8() => (Some(Block::PerToken), check::FLOATS),
            _ => (Some(Block::Mx), check::FLOATS),
        };
        check::input("x", x, device, x_types)?;
        if let Some(bias) = &self.bias {
            check::input("bias", bias, device, check::FLOATS)?;
            check::shape("bias", bias, &[n])?;
        }
        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &[m, n])?;
        let inputs = [
            ("x", Some(x)),
            (WEIGHT.values, Some(values)),
            (WEIGHT.scales, self.weight.scales.as_ref()),
            ("tensor_scale", self.weight.tensor_scale.as_ref()),
            ("bias", self.bias.as_ref()),
        ];
        check::disjoint("out", out, &inputs)?;
        let x = Factor { values: Matrices::of(x), scales: None };
        let layer = Product::plain([1, m, n, k], x, weight, Matrices::of(out));
        Ok((Product { bias: self.bias.as_ref().map(Matrices::of), ..layer }, block))
    }
}
