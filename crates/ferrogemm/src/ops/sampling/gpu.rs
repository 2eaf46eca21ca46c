//! The sampling kernels.

use super::{ATTEMPTS, Choice, GROUP, MAX_VOCABULARY, MOST_SORTED, Sampling};
use crate::cuda::driver::Launch;
use crate::device::{KernelPath, Resources};
use crate::jit::{KernelSpec, kernel_struct};
use crate::kernel::source::{Constants, Source};
use crate::kernel::strided::Strided;
use crate::kernel::{KernelCall, VECTOR_BYTES, has_vectors};
use crate::{DType, Settings};

const THREADS: u32 = 512;
const BLOCKS_PER_SM: u32 = 2;
/// The most blocks that share a row.
const LARGEST_TEAM: u32 = 8;
/// A shorter share of a row does not repay a block.
const LEAST_GROUPS_PER_BLOCK: u32 = 32;
/// The blocks for a row that may be read again, even in a large batch, and the least share of each.
const REWEIGHING_TEAM: u32 = 4;
const GROUPS_PER_HELPER: u32 = 256;
/// Keys that shared memory holds.
const MOST_CANDIDATES: u32 = 1536;
/// The size of the kernel's `Shared`, and what each group adds.
const FIXED_BYTES: u32 = 8 * MOST_CANDIDATES + 3584;
const GROUP_BYTES: u32 = 10;

kernel_struct! {
    pub(super) struct Parameters {
        scores: Strided,
        tokens: Strided,
        state: Strided,
        vocabulary: u32,
        groups_per_block: u32,
        team_size: u32,
        are_logits: u32,
        has_wide_tokens: u32,
        is_joint: u32,
        temperature: f32,
        top_k: u32,
        top_p: f32,
        min_p: f32,
        /// Each of these replaces its number, unless its address is zero.
        temperatures: Strided,
        top_ks: Strided,
        /// Their upper halves, if they have 64 bits.
        upper_top_ks: Strided,
        top_ps: Strided,
        min_ps: Strided,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Method {
    Greedy,
    FromLogits,
    FromProbabilities,
}

/// A kernel of `sampling/greedy.cuh` or `sampling/draw.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SamplingKernel {
    pub method: Method,
    pub score: DType,
    /// Whether rows are whole, aligned vectors.
    pub vectors: bool,
}

impl SamplingKernel {
    /// Groups that a quad has on their way, which registers limit.
    fn depth(&self) -> u32 {
        match self.method {
            _ if !self.vectors => 1,
            Method::Greedy if self.score != DType::F32 => 4,
            _ => 2,
        }
    }

    fn shared_bytes_for(&self, vocabulary: usize) -> u32 {
        match self.method {
            Method::Greedy => 0,
            _ => FIXED_BYTES + GROUP_BYTES * vocabulary.div_ceil(GROUP) as u32,
        }
    }
}

impl KernelSpec for SamplingKernel {
    fn name(&self) -> String {
        let method = match self.method {
            Method::Greedy => "greedy",
            Method::FromLogits => "logits",
            Method::FromProbabilities => "probabilities",
        };
        format!("ferrogemm_sample_{method}_{}", self.score)
    }

    fn source(&self) -> String {
        let body = if self.method == Method::Greedy { "greedy" } else { "draw" };
        let constants: &Constants<'_> = &[
            ("THREADS", &THREADS),
            ("LARGEST_TEAM", &LARGEST_TEAM),
            ("GROUP", &GROUP),
            ("VECTORS", &self.vectors),
            ("DEPTH", &self.depth()),
            ("ARE_LOGITS", &(self.method == Method::FromLogits)),
            ("MOST_SORTED", &MOST_SORTED),
            ("MOST_CANDIDATES", &MOST_CANDIDATES),
            ("ATTEMPTS", &ATTEMPTS),
            ("FIXED_BYTES", &FIXED_BYTES),
            ("GROUP_BYTES", &GROUP_BYTES),
        ];
        Source::new()
            .declare::<Parameters>()
            .config("Config", &[("Score", Some(self.score))], constants, "")
            .include(&format!("sampling/{body}"))
            .finish(&self.name(), THREADS, if self.vectors { BLOCKS_PER_SM } else { 1 }, body)
    }

    fn shared_bytes(&self) -> u32 {
        self.shared_bytes_for(MAX_VOCABULARY)
    }
}

/// Whether top-p or min-p may meet more tokens than are sorted. Only the device knows a vector's
/// entries.
fn may_reject(job: &Sampling) -> bool {
    let is_sorted = job.top_k.number().is_some_and(|k| (1..=MOST_SORTED).contains(&k));
    let has_filter = job.top_p.number() != Some(1.0) || job.min_p.number() != Some(0.0);
    job.state.is_some() && has_filter && !is_sorted
}

/// The blocks that share a row, which never changes its token.
fn team_size(job: &Sampling, groups: u32, resources: &Resources) -> u32 {
    if resources.path == KernelPath::Portable {
        return 1;
    }
    let (rows, sms) = (job.rows as u32, resources.sms);
    let spread = if rows <= sms {
        // Each block should have a multiprocessor. A cluster lies within one GPC, so those of more
        // than two leave some over.
        (sms / rows).min(2).max(sms * 4 / 5 / rows)
    } else {
        // Halves even out a batch that would leave few multiprocessors with a second row.
        1 + u32::from(rows <= sms * 3 / 2)
    };
    // The slowest row of a batch is then read again, while most of the card has nothing to do.
    let helping =
        if may_reject(job) { (groups / GROUPS_PER_HELPER).min(REWEIGHING_TEAM) } else { 1 };
    let wanted = spread.min(groups / LEAST_GROUPS_PER_BLOCK).max(helping);
    wanted.clamp(1, LARGEST_TEAM.min(resources.largest_cluster))
}

fn by_row<Number: Copy>(choice: Choice<Number>) -> Strided {
    choice.vector().map(|&vector| vector.into()).unwrap_or_default()
}

pub(super) fn plan(
    job: &Sampling,
    resources: &Resources,
    settings: Settings,
) -> KernelCall<SamplingKernel, Parameters> {
    let (rows, groups, score) =
        (job.rows as u32, job.vocabulary.div_ceil(GROUP) as u32, job.scores.dtype);
    let method = match job.state {
        None => Method::Greedy,
        Some(_) if job.are_logits => Method::FromLogits,
        Some(_) => Method::FromProbabilities,
    };
    let vectors = has_vectors(&job.scores, job.vocabulary, VECTOR_BYTES / score.size());
    let kernel = SamplingKernel { method, score, vectors };
    let team = team_size(job, groups, resources);
    let top_ks = by_row(job.top_k);
    KernelCall {
        kernel,
        launch: Launch {
            cluster: team,
            shared_bytes: kernel.shared_bytes_for(job.vocabulary),
            ..Launch::new(rows * team, THREADS, settings)
        },
        parameters: Parameters {
            scores: job.scores.into(),
            tokens: job.tokens.into(),
            state: job.state.map(Strided::from).unwrap_or_default(),
            vocabulary: job.vocabulary as u32,
            groups_per_block: groups.div_ceil(team),
            team_size: team,
            are_logits: job.are_logits.into(),
            has_wide_tokens: (job.tokens.dtype == DType::I64).into(),
            is_joint: job.is_joint.into(),
            temperature: job.temperature.number().unwrap_or_default(),
            top_k: job.top_k.number().unwrap_or_default().min(job.vocabulary) as u32,
            top_p: job.top_p.number().unwrap_or_default(),
            min_p: job.min_p.number().unwrap_or_default(),
            temperatures: by_row(job.temperature),
            top_ks,
            upper_top_ks: match job.top_k.vector() {
                Some(ks) if ks.dtype == DType::I64 => Strided { address: ks.address + 4, ..top_ks },
                _ => Strided::default(),
            },
            top_ps: by_row(job.top_p),
            min_ps: by_row(job.min_p),
        },
    }
}
