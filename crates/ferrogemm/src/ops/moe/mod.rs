//! A whole FP8 mixture-of-experts layer.

mod chain;
mod cpu;
mod gpu;
mod kernel;
pub(crate) mod sample;
mod steps;
mod workspace;

use workspace::{Chain, Workspace};

use crate::cuda::queue::Queue;
use crate::format::{Accepted, Factor, Role};
use crate::op::{Job, Operation, Output};
use crate::ops::gemm::{Gating, GemmJob, Planned};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Operand, Result, Settings, Stream, Tensor, TensorMut};

pub(crate) mod internals {
    pub use super::sample::MoeLayer;
    pub use super::steps::{MoeBuffers, MoeStep};
}

/// A token's slots fit the lanes of one warp.
const MAX_TOP_K: usize = 32;
/// The sort keeps two counters for each in shared memory.
pub(crate) const MAX_LOCAL_EXPERTS: usize = 4096;
/// Columns that kernels may step past the end of a row still count in 32 bits.
const MAX_WIDTH: usize = 1 << 24;

const TOKENS: Role = Role { values: "tokens", scales: "tokens' scales", k_is_last: true };
const GATE_UP: Role = Role { values: "gate_up", scales: "gate_up's scales", k_is_last: true };
const DOWN: Role = Role { values: "down", scales: "down's scales", k_is_last: true };

/// `out[t] = sum over slots s of weights[t, s] * expert[ids[t, s]](tokens[t])`, where an expert
/// computes `down @ (silu(gate @ x) * (up @ x))` in block FP8.
///
/// Tokens and activations are quantized as [`Format::FP8_TOKEN`](crate::Format::FP8_TOKEN) says. Each
/// expert's result is rounded to BF16, and the sum runs in slot order in FP32. A slot whose id
/// names no local expert, such as -1, adds nothing. Routing is read on the device, so a captured
/// graph follows its changes.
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
}

impl<'a> Moe<'a> {
    /// A layer of `E` experts with hidden size `H` and intermediate size `I`, for `T` tokens.
    ///
    /// - `tokens` is `[T, H]` in BF16, FP16 or FP32, or in E4M3 with scales.
    /// - `ids` is `[T, top_k]` in I32 or I64, and `weights` the same in BF16, FP16 or FP32.
    /// - `gate_up` is `[E, 2 I, H]`: each expert's gate projection, then its up projection.
    /// - `down` is `[E, H, I]`. Both are E4M3, with scales as for [`Operand::scaled`].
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

    /// Computes into `out`, which is `[T, H]` in BF16, FP16 or FP32.
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    fn layer(&self, out: &Tensor<'_>, device: Device) -> Result<Layer> {
        let (x, gate_up, down) = (&self.tokens.values, &self.gate_up.values, &self.down.values);
        let [tokens, hidden] = check::sizes("tokens", x, "[T, H]")?;
        let x_factor = if x.dtype() == DType::F32 && self.tokens.scales.is_none() {
            check::input("tokens", x, device, check::FLOATS)?;
            self.tokens.check_stated_types(TOKENS)?;
            Factor::plain(Matrices::of(x))
        } else {
            Factor::new(&self.tokens, TOKENS, device, Accepted::BlockFp8)?
        };

        check::input("ids", &self.ids, device, check::INDICES)?;
        let top_k = match *self.ids.shape() {
            [rows, top_k] if rows == tokens && top_k <= MAX_TOP_K => top_k,
            _ => {
                let expected = format!("shape [{tokens}, top_k] with top_k up to {MAX_TOP_K}");
                return Err(check::wrong_shape("ids", expected, &self.ids));
            }
        };
        check::input("weights", &self.weights, device, check::FLOATS)?;
        check::shape("weights", &self.weights, &[tokens, top_k])?;

        let stored = hidden.div_ceil(self.gate_up.values_per_element());
        let (experts, intermediate) = match *gate_up.shape() {
            [experts, both, cols] if both % 2 == 0 && cols == stored => (experts, both / 2),
            _ => {
                let expected = format!("shape [E, 2 I, {stored}]");
                return Err(check::wrong_shape("gate_up", expected, gate_up));
            }
        };
        let stored = intermediate.div_ceil(self.down.values_per_element());
        check::shape("down", down, &[experts, hidden, stored])?;
        let gate_up_factor = block_fp8(&self.gate_up, GATE_UP, device)?;
        let down_factor = block_fp8(&self.down, DOWN, device)?;

        if self.first_expert > check::MAX_AXIS {
            let expected = format!("at most {}", check::MAX_AXIS);
            return Err(Error::invalid("first_expert", expected, self.first_expert));
        }
        let end = self.first_expert + experts;
        if let Some(total) = self.total_experts.filter(|&total| total < end) {
            let expected = format!("at least {end}, where the local experts end");
            return Err(Error::invalid("total_experts", expected, total));
        }
        if let Some(limit) = self.limit.filter(|limit| limit.is_nan() || *limit <= 0.0) {
            return Err(Error::invalid("clamp", "a positive limit", limit));
        }

        check::output("out", out, device, check::FLOATS)?;
        check::shape("out", out, &[tokens, hidden])?;
        check::disjoint("out", out, &self.inputs())?;
        if experts > MAX_LOCAL_EXPERTS
            || tokens * top_k > check::MAX_AXIS
            || hidden.max(intermediate) > MAX_WIDTH
        {
            return Err(Error::Unsupported(format!(
                "a layer may have up to {MAX_LOCAL_EXPERTS} local experts, {} slots and \
                 {MAX_WIDTH} columns; gate_up has shape {:?} and ids {:?}",
                check::MAX_AXIS,
                gate_up.shape(),
                self.ids.shape()
            )));
        }

        let second = intermediate as u32;
        let (first_gate, first_up) = if self.up_first { (second, 0) } else { (0, second) };
        let total_experts = self.total_experts.unwrap_or(experts).max(1);
        Ok(Layer {
            tokens,
            top_k,
            hidden,
            intermediate,
            experts,
            first_expert: self.first_expert,
            expected_rows: (tokens * top_k * experts).div_ceil(total_experts),
            x: x_factor,
            ids: Matrices::of(&self.ids),
            weights: Matrices::of(&self.weights),
            gate_up: gate_up_factor,
            down: down_factor,
            out: Matrices::of(out),
            gating: Gating {
                first_gate,
                first_up,
                has_limit: self.limit.is_some().into(),
                limit: self.limit.unwrap_or(f32::INFINITY),
            },
        })
    }

    fn inputs(&self) -> [(&'static str, Option<&Tensor<'a>>); 8] {
        [
            (TOKENS.values, Some(&self.tokens.values)),
            (TOKENS.scales, self.tokens.scales.as_ref()),
            ("ids", Some(&self.ids)),
            ("weights", Some(&self.weights)),
            (GATE_UP.values, Some(&self.gate_up.values)),
            (GATE_UP.scales, self.gate_up.scales.as_ref()),
            (DOWN.values, Some(&self.down.values)),
            (DOWN.scales, self.down.scales.as_ref()),
        ]
    }
}

/// Checks a stack of weights.
fn block_fp8(weights: &Operand<'_>, role: Role, device: Device) -> Result<Factor> {
    let dtype = weights.values.dtype();
    if check::FLOATS.contains(&dtype) && weights.scales.is_none() {
        return Err(Error::unsupported(role.values, "block FP8", format!("type {dtype}")));
    }
    Factor::new(weights, role, device, Accepted::BlockFp8)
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
}

/// The plans of a first product that activates.
impl Planned for Moe<'_> {
    fn job(&self, out: &Tensor<'_>, device: Device) -> Result<GemmJob> {
        let layer = self.layer(out, device)?;
        Ok(Workspace::at(0, &layer, Chain::Fused).0.gate_up_job(&layer))
    }
}

/// A validated [`Moe`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    pub tokens: usize,
    pub top_k: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub experts: usize,
    pub first_expert: usize,
    /// Slots of all local experts together, as a hint.
    pub expected_rows: usize,
    pub x: Factor,
    pub ids: Matrices,
    pub weights: Matrices,
    pub gate_up: Factor,
    pub down: Factor,
    pub out: Matrices,
    pub gating: Gating,
}

impl Layer {
    pub fn slots(&self) -> usize {
        self.tokens * self.top_k
    }

    /// The ids as one row, if they are evenly spaced.
    fn slot_ids(&self) -> Option<Matrices> {
        let Matrices { row_stride, col_stride, .. } = self.ids;
        let step = if self.top_k == 1 { row_stride } else { col_stride };
        (self.tokens == 1 || row_stride == self.top_k * step).then_some(Matrices {
            row_stride: 0,
            col_stride: step,
            ..self.ids
        })
    }
}

impl Job for Layer {
    fn is_empty(&self) -> bool {
        self.tokens == 0 || self.hidden == 0
    }

    unsafe fn cpu(&self, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self, settings) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::run(queue, settings, self) }
    }
}
