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
    is_softmax: bool,
    bias: Option<Tensor<'a>>,
    groups: usize,
    kept_groups: usize,
    top_k: usize,
    renormalizes: bool,
    scale: f32,
}

impl<'a> Route<'a> {
    /// Scores are the softmax of `logits`, which is `[T, E]` in BF16, FP16 or FP32. The choice
    /// compares the logits themselves, so it is exact.
    pub fn softmax(logits: Tensor<'a>) -> Self {
        Self { is_softmax: true, ..Self::sigmoid(logits) }
    }

    /// Scores are the sigmoid of each logit, in FP32, as in DeepSeek-V3.
    pub fn sigmoid(logits: Tensor<'a>) -> Self {
        Self {
            logits,
            is_softmax: false,
            bias: None,
            groups: 1,
            kept_groups: 1,
            top_k: 0,
            renormalizes: true,
            scale: 1.0,
        }
    }

    /// Adds `bias`, which is `[E]`, to sigmoid scores for the choice, but not for the weights.
    pub fn bias(self, bias: Tensor<'a>) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// Splits the experts into `groups` equal runs, and chooses only from the `kept` runs whose
    /// two best biased sigmoid scores have the largest sums.
    pub fn groups(self, groups: usize, kept: usize) -> Self {
        Self { groups, kept_groups: kept, ..self }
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
}

impl Operation<2> for Route<'_> {
    fn outputs(&self) -> Result<[Output; 2]> {
        let [tokens, experts] = check::sizes("logits", &self.logits, "[T, E]")?;
        check_top_k(self.top_k, experts)?;
        Ok([DType::I32, DType::F32].map(|dtype| Output::new(dtype, &[tokens, self.top_k])))
    }

    fn validate(&self, [ids, weights]: [&Tensor<'_>; 2], device: Device) -> Result<impl Job> {
        let Self { logits, is_softmax, groups, kept_groups, renormalizes, scale, .. } = *self;
        check::input("logits", &logits, device, check::FLOATS)?;
        let [tokens, experts] = check::sizes("logits", &logits, "[T, E]")?;
        if experts > MAX_EXPERTS {
            return Err(check::wrong_shape(
                "logits",
                format!("at most {MAX_EXPERTS} experts"),
                &logits,
            ));
        }
        if let Some(bias) = &self.bias {
            if is_softmax {
                return Err(Error::invalid("bias", "none with softmax scores", "a tensor"));
            }
            check::input("bias", bias, device, check::FLOATS)?;
            check::shape("bias", bias, &[experts])?;
        }
        if is_softmax && groups != 1 {
            return Err(Error::invalid("groups", "1 with softmax scores", groups));
        }
        if !(1..=MAX_GROUPS).contains(&groups) || !experts.is_multiple_of(groups) {
            let expected = format!("a divisor of the {experts} experts, up to {MAX_GROUPS}");
            return Err(Error::invalid("groups", expected, groups));
        }
        if !(1..=groups).contains(&kept_groups) {
            return Err(Error::invalid("kept_groups", format!("1 to {groups}"), kept_groups));
        }

        check::output("ids", ids, device, check::INDICES)?;
        let [_, top_k] = check::sizes("ids", ids, "[T, top_k]")?;
        check_top_k(top_k, MAX_TOP_K.min(experts / groups * kept_groups))?;
        check::shape("ids", ids, &[tokens, top_k])?;
        check::output("weights", weights, device, &[DType::F32])?;
        check::shape("weights", weights, &[tokens, top_k])?;
        let others = [("logits", Some(&logits)), ("bias", self.bias.as_ref()), ("ids", Some(ids))];
        check::disjoint("ids", ids, &others[..2])?;
        check::disjoint("weights", weights, &others)?;
        Ok(Routing {
            tokens,
            experts,
            top_k,
            is_softmax,
            groups,
            kept_groups,
            renormalizes,
            scale,
            logits: Matrices::of(&logits),
            bias: self.bias.as_ref().map(Matrices::of),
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

/// A validated [`Route`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routing {
    pub tokens: usize,
    pub experts: usize,
    pub top_k: usize,
    pub is_softmax: bool,
    pub groups: usize,
    pub kept_groups: usize,
    pub renormalizes: bool,
    pub scale: f32,
    pub logits: Matrices,
    pub bias: Option<Matrices>,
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
