//! From each row of logits or probabilities to one token.

mod cpu;
mod gpu;
mod philox;
mod rule;
pub(crate) mod sample;

use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Result, Settings, Stream, Tensor, TensorMut};

/// Neighbouring tokens that are summarized together. This and the next two constants shape the
/// draw, so changing one changes the token that a seed gives.
const GROUP: usize = 64;
/// The largest top k that is sorted. More tokens are drawn from by rejection.
const MOST_SORTED: usize = 256;
/// Proposals in one round. If all are rejected, they narrow the next.
const ATTEMPTS: u32 = 8;
/// A row's summaries fit the shared memory of every card, and its mass 63 bits.
const MAX_VOCABULARY: usize = 1 << 19;

/// Chooses a token from each row of logits or probabilities, in one launch.
///
/// The temperature applies first, then top-k, top-p and min-p. Among equal scores the lower id
/// ranks first. NaN, logits of minus infinity and probabilities of zero or less are never chosen,
/// and a row with nothing else gives token 0. A token depends only on its row's scores, options and
/// state, and is the same on every device.
///
/// ```
/// use ferrogemm::{Sampler, Stream, Tensor, TensorMut};
///
/// let logits = Tensor::from_slice(&[0.5_f32, 3.0, -1.0, 2.5], &[1, 4])?;
/// let (mut state, mut token) = ([1234_i64, 0], [0_i32]);
/// Sampler::logits(logits).temperature(0.8).top_k(2).run(
///     &Stream::cpu(),
///     TensorMut::from_slice(&mut state, &[1, 2])?,
///     TensorMut::from_slice(&mut token, &[1])?,
/// )?;
/// assert!(matches!(token, [1 | 3]));
/// assert_eq!(state, [1234, 1]);
///
/// Sampler::logits(logits).run_greedy(&Stream::cpu(), TensorMut::from_slice(&mut token, &[1])?)?;
/// assert_eq!(token, [1]);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampler<'a> {
    scores: Tensor<'a>,
    are_logits: bool,
    temperature: Choice<f32, Tensor<'a>>,
    top_k: Choice<usize, Tensor<'a>>,
    top_p: Choice<f32, Tensor<'a>>,
    min_p: Choice<f32, Tensor<'a>>,
    is_joint: bool,
}

/// One number for all rows, or a vector with one for each.
#[derive(Clone, Copy, Debug)]
enum Choice<Number, Vector = Matrices> {
    All(Number),
    ByRow(Vector),
}

impl<'a> Sampler<'a> {
    /// `logits` is `[rows, vocabulary]` in BF16, FP16 or FP32.
    pub fn logits(logits: Tensor<'a>) -> Self {
        Self {
            scores: logits,
            are_logits: true,
            temperature: Choice::All(1.0),
            top_k: Choice::All(0),
            top_p: Choice::All(1.0),
            min_p: Choice::All(0.0),
            is_joint: false,
        }
    }

    /// The same for probabilities, which need not sum to one. They take no temperature.
    pub fn probabilities(probabilities: Tensor<'a>) -> Self {
        Self { are_logits: false, ..Self::logits(probabilities) }
    }

    /// Divides the logits. Zero is greedy, and the default is 1.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature: Choice::All(temperature), ..self }
    }

    /// `[rows]` in FP32. An entry that is not positive is greedy.
    pub fn temperature_by_row(self, temperatures: Tensor<'a>) -> Self {
        Self { temperature: Choice::ByRow(temperatures), ..self }
    }

    /// Keeps exactly the `k` best tokens. Zero, the default, keeps all.
    pub fn top_k(self, k: usize) -> Self {
        Self { top_k: Choice::All(k), ..self }
    }

    /// `[rows]` in I32 or I64. An entry that is not positive keeps all.
    pub fn top_k_by_row(self, ks: Tensor<'a>) -> Self {
        Self { top_k: Choice::ByRow(ks), ..self }
    }

    /// Keeps the fewest best tokens that have the share `p` of what top-k left. Zero is greedy, and
    /// the default is 1.
    pub fn top_p(self, p: f32) -> Self {
        Self { top_p: Choice::All(p), ..self }
    }

    /// `[rows]` in FP32. Entries are clamped, and NaN keeps all.
    pub fn top_p_by_row(self, ps: Tensor<'a>) -> Self {
        Self { top_p: Choice::ByRow(ps), ..self }
    }

    /// Keeps the tokens that are at least `p` times as likely as the best. The default is 0.
    pub fn min_p(self, p: f32) -> Self {
        Self { min_p: Choice::All(p), ..self }
    }

    /// `[rows]` in FP32. Entries are clamped, and NaN keeps all.
    pub fn min_p_by_row(self, ps: Tensor<'a>) -> Self {
        Self { min_p: Choice::ByRow(ps), ..self }
    }

    /// Whether top-p is a share of the whole row instead, as in FlashInfer's `"joint"` order.
    pub fn joint(self, is_joint: bool) -> Self {
        Self { is_joint, ..self }
    }

    /// Draws `tokens`, which is `[rows]` in I32 or I64.
    ///
    /// `state` is `[rows, 2]` in I64, with a seed and a counter for each row. The call adds one to
    /// each counter, so the replay of a graph draws anew. Give the rows different seeds.
    pub fn run(&self, stream: &Stream, state: TensorMut<'_>, tokens: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [tokens, state])
    }

    /// Fills `tokens` with each row's best, which no option changes.
    pub fn run_greedy(&self, stream: &Stream, tokens: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [tokens])
    }

    fn name(&self) -> &'static str {
        if self.are_logits { "logits" } else { "probabilities" }
    }

    fn sizes(&self) -> Result<[usize; 2]> {
        check::sizes(self.name(), &self.scores, "[rows, vocabulary]")
    }

    fn check_numbers(&self) -> Result<()> {
        match self.temperature {
            Choice::All(1.0) => {}
            _ if !self.are_logits => {
                return Err(Error::invalid("temperature", "none with probabilities", "one"));
            }
            Choice::All(number) if !(0.0..=f32::MAX).contains(&number) => {
                let expected = "a finite number that is not negative";
                return Err(Error::invalid("temperature", expected, number));
            }
            _ => {}
        }
        for (name, share) in [("top_p", self.top_p), ("min_p", self.min_p)] {
            if let Choice::All(share) = share
                && !(0.0..=1.0).contains(&share)
            {
                return Err(Error::invalid(name, "0 to 1", share));
            }
        }
        Ok(())
    }

    fn job(
        &self,
        tokens: &Tensor<'_>,
        state: Option<&Tensor<'_>>,
        device: Device,
    ) -> Result<Sampling> {
        let (name, scores) = (self.name(), &self.scores);
        check::input(name, scores, device, check::FLOATS)?;
        let [rows, vocabulary] = self.sizes()?;
        if vocabulary == 0 {
            return Err(check::wrong_shape(name, "at least one token", scores));
        }
        self.check_numbers()?;
        let vectors = [
            ("temperature", self.temperature.vector(), &[DType::F32][..]),
            ("top_k", self.top_k.vector(), check::INDICES),
            ("top_p", self.top_p.vector(), &[DType::F32]),
            ("min_p", self.min_p.vector(), &[DType::F32]),
        ];
        for (name, vector, dtypes) in vectors {
            let Some(vector) = vector else { continue };
            check::input(name, vector, device, dtypes)?;
            check::shape(name, vector, &[rows])?;
        }
        let check_output = |output_name, output, dtypes, shape: &[usize]| {
            check::output(output_name, output, device, dtypes)?;
            check::shape(output_name, output, shape)?;
            check::disjoint(output_name, output, &[(name, Some(scores))])?;
            check::disjoint(output_name, output, &vectors.map(|(name, vector, _)| (name, vector)))
        };
        check_output("tokens", tokens, check::INDICES, &[rows])?;
        if let Some(state) = state {
            check_output("state", state, &[DType::I64], &[rows, 2])?;
            check::disjoint("state", state, &[("tokens", Some(tokens))])?;
            if vocabulary > MAX_VOCABULARY {
                let (taken, found) = (format!("up to {MAX_VOCABULARY}"), vocabulary);
                return Err(Error::unsupported(name, taken, format!("{found} tokens")));
            }
        }
        Ok(Sampling {
            rows,
            vocabulary,
            scores: Matrices::of(scores),
            are_logits: self.are_logits,
            temperature: self.temperature.reduced(),
            top_k: self.top_k.reduced(),
            top_p: self.top_p.reduced(),
            min_p: self.min_p.reduced(),
            is_joint: self.is_joint,
            state: state.map(Matrices::of),
            tokens: Matrices::of(tokens),
        })
    }
}

impl<Number: Copy, Vector> Choice<Number, Vector> {
    fn number(&self) -> Option<Number> {
        if let Self::All(number) = *self { Some(number) } else { None }
    }

    fn vector(&self) -> Option<&Vector> {
        if let Self::ByRow(vector) = self { Some(vector) } else { None }
    }
}

impl<Number: Copy> Choice<Number, Tensor<'_>> {
    fn reduced(&self) -> Choice<Number> {
        match self {
            Self::All(number) => Choice::All(*number),
            Self::ByRow(vector) => Choice::ByRow(Matrices::of(vector)),
        }
    }
}

/// The greedy choice.
impl Operation<1> for Sampler<'_> {
    fn outputs(&self) -> Result<[Output; 1]> {
        Ok([Output::new(DType::I64, &self.sizes()?[..1])])
    }

    fn validate(&self, [tokens]: [&Tensor<'_>; 1], device: Device) -> Result<impl Job> {
        self.job(tokens, None, device)
    }
}

/// A draw, which also writes the state.
impl Operation<2> for Sampler<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        let [rows, _] = self.sizes()?;
        Ok([Output::new(DType::I64, &[rows]), Output::new(DType::I64, &[rows, 2])])
    }

    fn validate(&self, [tokens, state]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        self.job(tokens, Some(state), device)
    }
}

/// A validated [`Sampler`].
#[derive(Clone, Copy, Debug)]
struct Sampling {
    rows: usize,
    vocabulary: usize,
    scores: Matrices,
    are_logits: bool,
    temperature: Choice<f32>,
    top_k: Choice<usize>,
    top_p: Choice<f32>,
    min_p: Choice<f32>,
    is_joint: bool,
    /// Without one, the choice is greedy.
    state: Option<Matrices>,
    tokens: Matrices,
}

impl Job for Sampling {
    fn is_empty(&self) -> bool {
        self.rows == 0
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) };
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        let mut resources = queue.resources(&settings)?;
        loop {
            let call = gpu::plan(self, &resources, settings);
            let function = queue.gpu.function(&call.kernel)?;
            match queue.lower_cluster_limit(function, &call.launch)? {
                Some(limit) => resources.largest_cluster = limit,
                // SAFETY: passed on from the caller.
                None => return unsafe { queue.launch(function, &call.launch, &call.parameters) },
            }
        }
    }
}
