//! From a router's logits to each token's experts and their weights.

mod cpu;
mod gpu;
pub(crate) mod sample;

use crate::cuda::queue::Queue;
use crate::op::{Job, Operation, Output};
use crate::tensor::{Matrices, check};
use crate::{DType, Device, Error, Result, Settings, Stream, Tensor, TensorMut};

/// A token's scores fit the registers of one warp, and its groups and its choices the lanes.
const MAX_EXPERTS: usize = 1024;
const MAX_GROUPS: usize = 32;
const MAX_TOP_K: usize = 32;
const MAX_GROUP_TOP_K: usize = 2;

/// Chooses the `top_k` experts of each token, best first, for [`Moe`](crate::Moe).
///
/// Among equal scores the lower id wins, for experts and for groups. A NaN score counts as minus
/// infinity, so a token's ids are always distinct and in range.
///
/// ```
/// use ferrogemm::{Route, Stream, Tensor, TensorMut};
///
/// let (mut ids, mut weights) = ([0_i32; 2], [0.0_f32; 2]);
/// Route::softmax(Tensor::from_slice(&[0.0_f32, 3.0, 3.0, 3.0], &[1, 4])?).run(
///     &Stream::cpu(),
///     TensorMut::from_slice(&mut ids, &[1, 2])?,
///     TensorMut::from_slice(&mut weights, &[1, 2])?,
/// )?;
/// assert_eq!((ids, weights), ([1, 2], [0.5, 0.5]));
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Route<'a> {
    logits: Tensor<'a>,
    scores: Scores,
    scores_after_top_k: bool,
    bias: Option<Tensor<'a>>,
    groups: usize,
    kept_groups: usize,
    group_top_k: Option<usize>,
    chosen: Option<Tensor<'a>>,
    top_k: usize,
    renormalizes: bool,
    scale: f32,
}

impl<'a> Route<'a> {
    /// Scores are the softmax of `logits`, which is `[T, E]` in BF16, FP16 or FP32. Unless scores
    /// are added to a bias or to each other, the choice compares the logits, so it is exact.
    pub fn softmax(logits: Tensor<'a>) -> Self {
        Self::new(logits, Scores::Softmax)
    }

    /// Scores are the sigmoid of each logit, in FP32, as in DeepSeek-V3.
    pub fn sigmoid(logits: Tensor<'a>) -> Self {
        Self::new(logits, Scores::Sigmoid)
    }

    /// Chooses the largest logits and only then takes their sigmoids, as Llama 4 does, so that
    /// logits whose sigmoids round to the same value do not tie. It takes no bias and no groups.
    pub fn sigmoid_after_top_k(logits: Tensor<'a>) -> Self {
        Self { scores_after_top_k: true, ..Self::sigmoid(logits) }
    }

    /// Scores are `sqrt(ln(1 + exp(logit)))`, in FP32, as in DeepSeek-V4.
    pub fn sqrt_softplus(logits: Tensor<'a>) -> Self {
        Self::new(logits, Scores::SqrtSoftplus)
    }

    fn new(logits: Tensor<'a>, scores: Scores) -> Self {
        Self {
            logits,
            scores,
            scores_after_top_k: false,
            bias: None,
            groups: 1,
            kept_groups: 1,
            group_top_k: None,
            chosen: None,
            top_k: 0,
            renormalizes: true,
            scale: 1.0,
        }
    }

    /// Adds `bias`, which is `[E]`, to the scores for the choice, but not for the weights. A bias
    /// of the router's linear layer belongs in the logits instead.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Splits the experts into `groups` equal runs, and chooses only from the `kept` best runs.
    pub fn groups(self, groups: usize, kept: usize) -> Self {
        Self { groups, kept_groups: kept, ..self }
    }

    /// Ranks each group by the sum of its `count` best biased scores, 1 or 2. The default is 1 for
    /// a softmax without a bias, as in DeepSeek-V2, and otherwise 2, as in DeepSeek-V3.
    pub fn group_top_k(self, count: usize) -> Self {
        Self { group_top_k: Some(count), ..self }
    }

    /// Weighs these experts instead of choosing, as DeepSeek-V4's hash layers do. `chosen` is
    /// `[T, top_k]` in I32 or I64. An entry that names no expert gives the id -1 and the weight 0.
    pub fn chosen(self, chosen: Tensor<'a>) -> Self {
        Self { chosen: Some(chosen), ..self }
    }

    /// Whether to divide the chosen scores by their sum. On by default.
    pub fn renormalize(self, renormalizes: bool) -> Self {
        Self { renormalizes, ..self }
    }

    /// Multiplies the weights in the end.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Sizes new outputs. Given ones have their own size.
    #[doc(hidden)]
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Fills `ids`, in I32 or I64, and `weights`, in FP32. Both are `[T, top_k]`.
    pub fn run(&self, stream: &Stream, ids: TensorMut<'_>, weights: TensorMut<'_>) -> Result<()> {
        self.dispatch(stream, [ids, weights])
    }

    /// `None` if every expert competes.
    fn group_limit(&self, experts: usize) -> Result<Option<GroupLimit>> {
        let (count, kept) = (self.groups, self.kept_groups);
        if !(1..=MAX_GROUPS).contains(&count) || !experts.is_multiple_of(count) {
            let expected = format!("a divisor of the {experts} experts, up to {MAX_GROUPS}");
            return Err(Error::invalid("groups", expected, count));
        }
        if !(1..=count).contains(&kept) {
            return Err(Error::invalid("kept_groups", format!("1 to {count}"), kept));
        }
        let usual = if self.is_plain_softmax() { 1 } else { 2 };
        let top_k = self.group_top_k.unwrap_or(usual);
        if top_k == 0 {
            return Err(Error::invalid("group_top_k", "1 or more", top_k));
        }
        if top_k > MAX_GROUP_TOP_K {
            let taken = format!("up to {MAX_GROUP_TOP_K}");
            return Err(Error::unsupported(
                "group_top_k",
                taken,
                format!("{top_k} scores of a group"),
            ));
        }
        Ok((kept < count).then_some(GroupLimit { count, kept, top_k }))
    }

    fn is_plain_softmax(&self) -> bool {
        self.scores == Scores::Softmax && self.bias.is_none()
    }

    /// Refuses a bias or groups where they would have no effect.
    fn check_steering(&self) -> Result<()> {
        let (argument, found) = match self.bias {
            Some(_) => ("bias", "a bias"),
            None if self.groups != 1 => ("groups", "groups"),
            None => return Ok(()),
        };
        if self.chosen.is_some() {
            return Err(Error::invalid(
                argument,
                "none when the experts are already chosen",
                found,
            ));
        }
        if self.scores_after_top_k {
            return Err(Error::unsupported(argument, "the plain top k of the logits", found));
        }
        Ok(())
    }
}

impl Operation<2> for Route<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        let [tokens, experts] = check::sizes("logits", &self.logits, "[T, E]")?;
        check_top_k(self.top_k, experts)?;
        Ok([DType::I32, DType::F32].map(|dtype| Output::new(dtype, &[tokens, self.top_k])))
    }

    fn validate(&self, [ids, weights]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        let Self { logits, scores, bias, chosen, renormalizes, scale, .. } = *self;
        check::input("logits", &logits, device, check::FLOATS)?;
        let [tokens, experts] = check::sizes("logits", &logits, "[T, E]")?;
        if experts > MAX_EXPERTS {
            return Err(check::wrong_shape(
                "logits",
                format!("at most {MAX_EXPERTS} experts"),
                &logits,
            ));
        }
        if let Some(bias) = &bias {
            check::input("bias", bias, device, check::FLOATS)?;
            check::shape("bias", bias, &[experts])?;
        }
        let groups = self.group_limit(experts)?;
        self.check_steering()?;

        check::output("ids", ids, device, check::INDICES)?;
        let [_, top_k] = check::sizes("ids", ids, "[T, top_k]")?;
        check_top_k(top_k, MAX_TOP_K.min(experts / self.groups * self.kept_groups))?;
        check::shape("ids", ids, &[tokens, top_k])?;
        if let Some(chosen) = &chosen {
            check::input("chosen", chosen, device, check::INDICES)?;
            check::shape("chosen", chosen, &[tokens, top_k])?;
        }
        check::output("weights", weights, device, &[DType::F32])?;
        check::shape("weights", weights, &[tokens, top_k])?;
        let others = [
            ("logits", Some(&logits)),
            ("bias", bias.as_ref()),
            ("chosen", chosen.as_ref()),
            ("ids", Some(ids)),
        ];
        check::disjoint("ids", ids, &others[..3])?;
        check::disjoint("weights", weights, &others)?;

        let sums_scores = groups.is_some_and(|groups| groups.top_k > 1);
        let logits_suffice = self.scores_after_top_k || (self.is_plain_softmax() && !sums_scores);
        Ok(Routing {
            tokens,
            experts,
            top_k,
            scores,
            compares_logits: logits_suffice && chosen.is_none(),
            groups,
            renormalizes,
            scale,
            logits: Matrices::of(&logits),
            bias: bias.as_ref().map(Matrices::of),
            chosen: chosen.as_ref().map(Matrices::of),
            ids: Matrices::of(ids),
            weights: Matrices::of(weights),
        })
    }
}

fn check_top_k(top_k: usize, most: usize) -> Result<()> {
    if top_k > most {
        return Err(Error::invalid("top_k", format!("at most {most}"), top_k));
    }
    Ok(())
}

/// The function from a token's logits to its scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scores {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// Only the `kept` best of `count` equal runs of experts compete.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupLimit {
    pub count: usize,
    pub kept: usize,
    /// A group's score is the sum of this many of its best.
    pub top_k: usize,
}

/// A validated [`Route`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routing {
    pub tokens: usize,
    pub experts: usize,
    pub top_k: usize,
    pub scores: Scores,
    /// Logits have the order of their scores, with no ties from rounding. The first choice is then
    /// the largest logit.
    pub compares_logits: bool,
    pub groups: Option<GroupLimit>,
    pub renormalizes: bool,
    pub scale: f32,
    pub logits: Matrices,
    pub bias: Option<Matrices>,
    pub chosen: Option<Matrices>,
    pub ids: Matrices,
    pub weights: Matrices,
}

impl Job for Routing {
    fn is_empty(&self) -> bool {
        self.tokens == 0 || self.top_k == 0
    }

    unsafe fn cpu(&self, _: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { cpu::run(self) };
        Ok(())
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { gpu::plan(self, settings).enqueue(queue) }
    }
}
