//! The gated delta net of Qwen3-Next and Qwen3.5, over a pool of states.

mod chunked;
mod cpu;
mod gpu;
mod job;
mod parameters;
mod recurrent;
pub(crate) mod sample;
mod validate;

use self::job::{Recurrence, Sizes};
use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::{Device, Result, Settings, Stream, Tensor, TensorMut};

/// How much of the state each token keeps, and how strongly it writes. All may be BF16, FP16 or FP32.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a warm call takes nothing from the heap")]
pub enum DeltaGates<'a> {
    /// As transformers and vLLM's prefill have them.
    Ready {
        /// The logarithm of the decay, `[..., value heads]`.
        g: Tensor<'a>,
        /// The strength of the write, likewise.
        beta: Tensor<'a>,
    },
    /// As they leave the projection: `g = -exp(a_log) * softplus(a + dt_bias)` and `beta = sigmoid(b)`.
    Raw {
        /// `[..., value heads]`.
        a: Tensor<'a>,
        /// Likewise.
        b: Tensor<'a>,
        /// `[value heads]`.
        a_log: Tensor<'a>,
        /// Likewise.
        dt_bias: Tensor<'a>,
    },
}

/// The gated delta rule. For each token and value head, with a state `S` of `[V, K]`:
///
/// ```text
/// S = exp(g) * S
/// S = S + beta * (value - S key) key^T
/// out = scale * S query
/// ```
///
/// ```
/// use ferrogemm::{DeltaGates, GatedDeltaNet, Stream, Tensor, TensorMut};
///
/// let key = Tensor::from_slice(&[0.0_f32, 1.0], &[1, 1, 2])?;
/// let value = Tensor::from_slice(&[6.0_f32], &[1, 1, 1])?;
/// let g = Tensor::from_slice(&[0.0_f32], &[1, 1])?;
/// let beta = Tensor::from_slice(&[0.5_f32], &[1, 1])?;
/// let (mut out, mut state) = ([0.0_f32], [1.0_f32, 2.0]);
/// GatedDeltaNet::new(key, key, value, DeltaGates::Ready { g, beta }).scale(1.0).run(
///     &Stream::cpu(),
///     TensorMut::from_slice(&mut out, &[1, 1, 1])?,
///     TensorMut::from_slice(&mut state, &[1, 1, 1, 2])?,
/// )?;
/// assert_eq!((out, state), ([4.0], [1.0, 4.0]));
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GatedDeltaNet<'a> {
    query: Tensor<'a>,
    key: Tensor<'a>,
    value: Tensor<'a>,
    gates: DeltaGates<'a>,
    offsets: Option<Tensor<'a>>,
    slots: Option<Tensor<'a>>,
    initial_states: Option<Tensor<'a>>,
    initial_slots: Option<Tensor<'a>>,
    normalize: bool,
    scale: Option<f32>,
}

impl<'a> GatedDeltaNet<'a> {
    /// `query` and `key` are `[..., key heads, K]`, and `value` is `[..., value heads, V]`, all of
    /// one float type. The leading axes are `[sequences, tokens]`, or `[sequences]` for one token
    /// each. Neighbouring value heads share a key head. A GPU takes K = V = 64 or 128.
    pub fn new(
        query: Tensor<'a>,
        key: Tensor<'a>,
        value: Tensor<'a>,
        gates: DeltaGates<'a>,
    ) -> Self {
        Self {
            query,
            key,
            value,
            gates,
            offsets: None,
            slots: None,
            initial_states: None,
            initial_slots: None,
            normalize: false,
            scale: None,
        }
    }

    /// For a ragged batch, whose leading axes are `[tokens]` or `[1, tokens]`. Sequence `i` has the
    /// tokens from `offsets[i]` up to `offsets[i + 1]`. Those of no sequence get no result.
    pub fn offsets(self, offsets: Tensor<'a>) -> Self {
        Self { offsets: Some(offsets), ..self }
    }

    /// Each sequence's slot in the pool, `[sequences]`, in place of its own number. With
    /// `[sequences, steps]`, the state after each of the first `steps` tokens goes to a slot of its
    /// own. A slot outside the pool, such as -1, reads as zeros and is not written.
    pub fn slots(self, slots: Tensor<'a>) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// A pool `[slots, value heads, V, K]` to start from, in place of the one that is written.
    pub fn initial_states(self, states: Tensor<'a>) -> Self {
        Self { initial_states: Some(states), ..self }
    }

    /// The slots to start from, `[sequences]`, in place of those that are written. With -1 a
    /// sequence starts from zero. None may be a slot that another sequence writes.
    pub fn initial_slots(self, slots: Tensor<'a>) -> Self {
        Self { initial_slots: Some(slots), ..self }
    }

    /// Whether each query and key is first divided by `sqrt(sum(x * x) + 1e-6)`. Off by default.
    pub fn normalize(self, normalize: bool) -> Self {
        Self { normalize, ..self }
    }

    /// `1 / sqrt(K)` by default.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Fills `out`, which has the shape and type of `value`, and updates `states`, an FP32 pool of
    /// `[slots, value heads, V, K]`. One of `[slots, steps, value heads, V, K]` gets the state after
    /// each of the first `steps` tokens, and needs [`GatedDeltaNet::initial_states`].
    pub fn run(&self, stream: &Stream, out: TensorMut<'_>, states: TensorMut<'_>) -> Result<()> {
        self.updating().dispatch(stream, [out, states])
    }

    /// Fills `out` and stores no state. Sequences start from [`GatedDeltaNet::initial_states`], or
    /// else from zero.
    pub fn run_without_update(&self, stream: &Stream, out: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [out])
    }

    /// The operation of [`GatedDeltaNet::run`].
    #[doc(hidden)]
    pub fn updating(&self) -> impl Operation<2> + Sync {
        Updating(self)
    }
}

impl Operation<1> for GatedDeltaNet<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        validate::sizes(self, self.query.device())?;
        Ok([Output::new(self.value.dtype(), self.value.shape())])
    }

    fn validate(&self, [out]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        validate::job(self, out, None, device)
    }
}

struct Updating<'a>(&'a GatedDeltaNet<'a>);

impl Operation<2> for Updating<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        let sizes = validate::sizes(self.0, self.0.query.device())?;
        let pool = [sizes.sequences, sizes.value_heads, sizes.value_size, sizes.key_size];
        self.0.outputs().map(|[out]| [out, Output::new(crate::DType::F32, &pool)])
    }

    fn validate(&self, [out, states]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        validate::job(self.0, out, Some(states), device)
    }
}

impl Job for Recurrence {
    fn is_empty(&self) -> bool {
        let Sizes { sequences, tokens, value_heads, value_size, .. } = self.sizes;
        [sequences, value_heads, value_size].contains(&0) || (tokens == 0 && self.target.is_none())
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) };
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::run(self, queue, settings) }
    }
}
