//! The routing kernel.

use super::{Routing, Scores};
use crate::cuda::driver::Launch;
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::source::{Constants, Source};
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, WARP_SIZE};
use crate::{DType, Settings};

const TOKENS_PER_BLOCK: u32 = 4;
const THREADS: u32 = TOKENS_PER_BLOCK * WARP_SIZE;

kernel_struct! {
    pub(crate) struct Parameters {
        logits: Strided,
        bias: Strided,
        ids: Strided,
        weights: Strided,
        tokens: u32,
        experts: u32,
        top_k: u32,
        groups: u32,
        kept_groups: u32,
        renormalizes: u32,
        scale: f32,
        chosen: Strided,
    }
}

/// A kernel of `route/route.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RouteKernel {
    /// The type of the logits.
    pub input: DType,
    /// The type of the bias, if there is one.
    pub bias: Option<DType>,
    /// The type of the experts that are already chosen, if they are.
    pub chosen: Option<DType>,
    /// The type of the ids.
    pub id: DType,
    pub scores: Scores,
    pub compares_logits: bool,
    /// How many scores of a group are summed, or 0 if every expert competes.
    pub group_top_k: u32,
    /// Scores in each lane's registers.
    pub experts_per_lane: u32,
}

impl KernelSpec for RouteKernel {
    fn name(&self) -> String {
        let scores = match self.scores {
            Scores::Softmax => "softmax",
            Scores::Sigmoid => "sigmoid",
            Scores::SqrtSoftplus => "sqrt_softplus",
        };
        format!("ferrogemm_route_{scores}_{}_{}", self.input, self.experts_per_lane * WARP_SIZE)
    }

    fn source(&self) -> String {
        let types = [
            ("Input", Some(self.input)),
            ("Bias", self.bias),
            ("Chosen", self.chosen),
            ("Id", Some(self.id)),
        ];
        let constants: &Constants<'_> = &[
            ("THREADS", &THREADS),
            ("IS_SOFTMAX", &(self.scores == Scores::Softmax)),
            ("IS_SIGMOID", &(self.scores == Scores::Sigmoid)),
            ("COMPARES_LOGITS", &self.compares_logits),
            ("GROUP_TOP_K", &self.group_top_k),
            ("PER_LANE", &self.experts_per_lane),
        ];
        Source::new()
            .declare::<Parameters>()
            .config("Config", &types, constants, "")
            .include("route/route")
            .finish(&self.name(), THREADS, 1, "route<Config>")
    }
}

pub(crate) fn plan(job: &Routing, settings: Settings) -> KernelCall<RouteKernel, Parameters> {
    let (tokens, experts) = (job.tokens as u32, job.experts as u32);
    KernelCall {
        kernel: RouteKernel {
            input: job.logits.dtype,
            bias: job.bias.map(|bias| bias.dtype),
            chosen: job.chosen.map(|chosen| chosen.dtype),
            id: job.ids.dtype,
            scores: job.scores,
            compares_logits: job.compares_logits,
            group_top_k: job.groups.map_or(0, |groups| groups.top_k as u32),
            experts_per_lane: experts.div_ceil(WARP_SIZE),
        },
        launch: Launch::new(tokens.div_ceil(TOKENS_PER_BLOCK), THREADS, settings),
        parameters: Parameters {
            logits: job.logits.into(),
            bias: job.bias.map(Strided::from).unwrap_or_default(),
            ids: job.ids.into(),
            weights: job.weights.into(),
            tokens,
            experts,
            top_k: job.top_k as u32,
            groups: job.groups.map_or(1, |groups| groups.count as u32),
            kept_groups: job.groups.map_or(1, |groups| groups.kept as u32),
            renormalizes: job.renormalizes.into(),
            scale: job.scale,
            chosen: job.chosen.map(Strided::from).unwrap_or_default(),
        },
    }
}
