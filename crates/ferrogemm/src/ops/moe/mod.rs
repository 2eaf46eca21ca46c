//! A whole mixture-of-experts layer.

mod chain;
mod cpu;
mod gpu;
mod kernel;
mod layer;
mod rehearsal;
mod rows;
pub(crate) mod sample;
mod sequence;
mod steps;
mod validate;
mod workspace;

use std::sync::Arc;

pub(crate) use layer::Layer;
use workspace::{Chain, Workspace};

use crate::op::rehearsal::LayerCall;
use crate::op::{Job, Operation, Output};
use crate::ops::gemm::{GemmJob, Planned};
use crate::tensor::check;
use crate::{Activation, DType, Device, Format, Operand, Result, Stream, Tensor, TensorMut};

pub(crate) mod internals {
    pub use super::sample::{MoeLayer, MoeVariant, SharedExpertLayer};
    pub use super::steps::{MoeBuffers, MoeStep};
}

/// `out[t] = sum over slots s of weights[t, s] * expert[ids[t, s]](tokens[t])`, where an expert
/// computes `down @ activation(gate @ x, up @ x)`.
///
/// Each weight decides what becomes of the rows that it multiplies, unless
/// [`Moe::activation_format`] does:
///
/// | Weight | Its input |
/// |---|---|
/// | E4M3 with a scale for each 128 of K, each row or the tensor | [`Format::FP8_TOKEN`] |
/// | MXFP8, or FP8 with any other scales | [`Format::MXFP8`], under [`ScaleRule::Ceil`](crate::ScaleRule::Ceil) |
/// | Four bits | BF16, or FP16 if the tokens are |
/// | BF16 or FP16 | The same type |
///
/// Each expert's result is rounded to BF16, or to FP16 if `down` multiplies that, and the sum runs
/// in slot order in FP32. A slot whose id names no local expert, such as -1, adds nothing. Routing
/// is read on the device, so a captured graph follows its changes.
///
/// ```
/// use ferrogemm::{E4M3, Moe, Operand, Stream, Tensor, TensorMut};
///
/// // Two experts, with hidden and intermediate sizes of one.
/// let gate_up = [32.0, 1.0, 32.0, 2.0].map(E4M3::from_f32);
/// let down = [1.0, 4.0].map(E4M3::from_f32);
/// let one = Tensor::from_slice(&[1.0_f32], &[])?;
/// let mut out = [0.0_f32];
/// Moe::new(
///     Tensor::from_slice(&[1.0_f32], &[1, 1])?,
///     Tensor::from_slice(&[1, 0], &[1, 2])?,
///     Tensor::from_slice(&[0.25_f32, 0.5], &[1, 2])?,
///     Operand::scaled(Tensor::from_slice(&gate_up, &[2, 2, 1])?, one),
///     Operand::scaled(Tensor::from_slice(&down, &[2, 1, 1])?, one),
/// )
/// .run(&Stream::cpu(), TensorMut::from_slice(&mut out, &[1, 1])?)?;
/// assert_eq!(out, [0.25 * 256.0 + 0.5 * 32.0]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Moe<'a> {
    tokens: Operand<'a>,
    ids: Tensor<'a>,
    weights: Tensor<'a>,
    gate_up: Operand<'a>,
    down: Operand<'a>,
    first_expert: usize,
    total_experts: Option<usize>,
    up_first: bool,
    limit: Option<f32>,
    activation: Activation,
    activation_format: Option<Format>,
    is_interleaved: bool,
    weighs_input: bool,
    gate_up_bias: Option<Tensor<'a>>,
    down_bias: Option<Tensor<'a>>,
    shared: Option<[Operand<'a>; 2]>,
    shared_weights: Option<Tensor<'a>>,
}

impl<'a> Moe<'a> {
    /// A layer of `E` experts with hidden size `H` and intermediate size `I`, for `T` tokens.
    ///
    /// - `tokens` is `[T, H]` in BF16, FP16 or FP32, or in [`Format::FP8_TOKEN`] or [`Format::MXFP8`].
    /// - `ids` is `[T, top_k]` in I32 or I64, and `weights` the same in BF16, FP16 or FP32.
    /// - `gate_up` is `[E, 2 I, H]`: each expert's gate projection, then its up projection.
    /// - `down` is `[E, H, I]`. Each may have any format that a product takes.
    pub fn new(
        tokens: impl Into<Operand<'a>>,
        ids: Tensor<'a>,
        weights: Tensor<'a>,
        gate_up: Operand<'a>,
        down: Operand<'a>,
    ) -> Self {
        Self {
            tokens: tokens.into(),
            ids,
            weights,
            gate_up,
            down,
            first_expert: 0,
            total_experts: None,
            up_first: false,
            limit: None,
            activation: Activation::default(),
            activation_format: None,
            is_interleaved: false,
            weighs_input: false,
            gate_up_bias: None,
            down_bias: None,
            shared: None,
            shared_weights: None,
        }
    }

    /// For expert parallelism: the given experts are those with ids `first..first + E`.
    pub fn first_expert(self, first: usize) -> Self {
        Self { first_expert: first, ..self }
    }

    /// How many experts the ids are spread over, on all devices together. It steers the choice of
    /// kernels and bounds nothing. Without it, every slot is expected to be local.
    pub fn total_experts(self, total: usize) -> Self {
        Self { total_experts: Some(total), ..self }
    }

    /// Whether the up projection comes before the gate in `gate_up`. Off by default.
    pub fn up_first(self, up_first: bool) -> Self {
        Self { up_first, ..self }
    }

    /// Before the activation, caps the gate at `limit` and keeps the up within `-limit..=limit`.
    pub fn clamp(self, limit: f32) -> Self {
        Self { limit: Some(limit), ..self }
    }

    /// What the experts do between their products. The default is [`Activation::SwiGlu`].
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Quantizes the inputs of both products to [`Format::FP8_TOKEN`] or [`Format::MXFP8`], as for
    /// W4A8. Both weights must be quantized. A shared expert keeps its usual formats.
    pub fn activation_format(self, format: Format) -> Self {
        Self { activation_format: Some(format), ..self }
    }

    /// Whether the rows of `gate_up` are a gate and an up in turn, as in gpt-oss. Off by default.
    pub fn interleaved(self, is_interleaved: bool) -> Self {
        Self { is_interleaved, ..self }
    }

    /// Whether the routing weights multiply the experts' inputs in place of their results, as in
    /// Llama 4. Off by default.
    pub fn weights_on_input(self, weighs_input: bool) -> Self {
        Self { weighs_input, ..self }
    }

    /// Adds a BF16, FP16 or FP32 row of `[E, 2 I]` to each expert's gates and ups, in their order.
    pub fn gate_up_bias(self, bias: Tensor<'a>) -> Self {
        Self { gate_up_bias: Some(bias), ..self }
    }

    /// Adds such a row of `[E, H]` to each expert's result, before its routing weight applies.
    pub fn down_bias(self, bias: Tensor<'a>) -> Self {
        Self { down_bias: Some(bias), ..self }
    }

    /// Adds the result of an expert that every token takes, from `gate_up` `[2 S, H]` and `down`
    /// `[H, S]`. It has its own size and formats, the others' activation and order, and no biases.
    pub fn shared_expert(
        self,
        gate_up: impl Into<Operand<'a>>,
        down: impl Into<Operand<'a>>,
    ) -> Self {
        Self { shared: Some([gate_up.into(), down.into()]), ..self }
    }

    /// Multiplies the shared expert's result by a BF16, FP16 or FP32 vector `[T]`, as in Qwen.
    pub fn shared_weights(self, weights: Tensor<'a>) -> Self {
        Self { shared_weights: Some(weights), ..self }
    }

    /// Computes into `out`, which is `[T, H]` in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }
}

/// Validates `down @ swiglu(gate @ x, up @ x)` for each row of `x`, which is one expert's work.
pub(crate) fn dense_layer(
    x: Tensor<'_>,
    [gate_up, down]: [Operand<'_>; 2],
    out: &Tensor<'_>,
    device: Device,
) -> Result<Layer> {
    Moe::new(x, x, x, gate_up, down).dense_layer(out, device)
}

impl Operation<1> for Moe<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        let tokens = &self.tokens.values;
        let is_float = check::FLOATS.contains(&tokens.dtype());
        Ok([Output::new(if is_float { tokens.dtype() } else { DType::BF16 }, tokens.shape())])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.layer(out, device)
    }

    fn as_layer(&self, [out]: [&Tensor<'_>; 1]) -> Option<Arc<dyn LayerCall>> {
        Some(Arc::new(rehearsal::MoeCall::new(self, out.dtype())))
    }
}

/// The plans of the first product, which activates if it can.
impl Planned for Moe<'_> {
    fn job(&self, out: &Tensor<'_>, device: Device) -> Result<GemmJob> {
        let layer = self.layer(out, device)?;
        let chain = if layer.is_fp8_swiglu() { Chain::Fused } else { Chain::Unfused };
        Ok(Workspace::at(0, &layer, chain).0.gate_up_job(&layer))
    }
}
