//! Prefill in chunks of 64 tokens, on tensor cores: its plan and its launches.

mod kernel;
mod layout;

use kernel::{CHUNK, Chunking, Parameters, PrepareKernel, ScanKernel};
pub(super) use layout::takes;

use super::job::{Recurrence, Sizes, Tokens};
use super::parameters::blocks;
use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratches;
use crate::device::{KernelPath, Resources};
use crate::jit::KernelSpec;
use crate::kernel::{KernelCall, LINE_BYTES, tma};
use crate::{Result, Settings};

/// What the launch for summaries costs, in the time of one chunk.
const CUT_OVERHEAD_CHUNKS: usize = 6;

/// How long sequences are cut into segments, which run side by side.
#[derive(Clone, Copy)]
struct Cut {
    segment_chunks: usize,
    /// Sequences of up to so many chunks stay whole.
    uncut_chunks: usize,
    /// The most segments that cut sequences can have.
    segments: usize,
}

impl Cut {
    /// None if no sequence could gain, since a cut one is gone through twice.
    fn of(sizes: &Sizes, total_tokens: usize, resources: &Resources) -> Option<Self> {
        let chunks = total_tokens.div_ceil(CHUNK);
        let blocks_each = sizes.value_heads * (sizes.value_size / kernel::GROUP_ROWS);
        let side_by_side = (resources.sms as usize / blocks_each).max(1);
        // A segment first goes through the summaries of all before it, so they must stay few.
        let segment_chunks = chunks.div_ceil(side_by_side).max((chunks / 2).isqrt());
        let uncut_chunks = 2 * segment_chunks + CUT_OVERHEAD_CHUNKS;
        let may_gain = sizes.tokens.div_ceil(CHUNK) > uncut_chunks;
        (may_gain && sizes.sequences <= kernel::MOST_SORTED).then(|| Self {
            segment_chunks,
            uncut_chunks,
            segments: chunks / segment_chunks + (chunks / uncut_chunks).min(sizes.sequences),
        })
    }
}

/// # Safety
/// As for [`crate::op::Job::run`], and [`takes`] must hold.
pub(super) unsafe fn run(
    job: &Recurrence,
    queue: &Queue,
    resources: &Resources,
    settings: Settings,
) -> Result<()> {
    let mut scratches = Scratches::<4>::new(queue);
    // SAFETY: passed on from the caller, and the scratch memory outlives the launches.
    let job = &unsafe { layout::with_addressable_inputs(job, queue, settings, &mut scratches)? };
    let Sizes { sequences, key_heads, value_heads, key_size: size, .. } = job.sizes;
    let total_tokens = layout::total_tokens(job);
    let cut = Cut::of(&job.sizes, total_tokens, resources);
    let summaries = cut.map_or(0, |cut| cut.segments);
    let segments =
        sequences + cut.map_or(0, |cut| total_tokens.div_ceil(CHUNK) / cut.segment_chunks);
    let records = total_tokens / CHUNK + sequences;

    let element = job.value.heads.dtype;
    let prepare = PrepareKernel { element, size };
    let shares = (value_heads / key_heads).div_ceil(kernel::PREPARED_HEADS);
    let preparing_blocks = blocks([records, key_heads, shares])?;
    let is_hopper = resources.path == KernelPath::Hopper;
    let whole_heads = if is_hopper { size / kernel::GROUP_ROWS } else { 1 };
    let scan = |summarizes, groups| {
        let state_vectors = job.has_state_vectors();
        ScanKernel { element, size, is_hopper, summarizes, groups, state_vectors, stages: 1 }
            .with_stages_within(resources.shared_bytes)
    };
    let (summarize, finish) = (scan(true, whole_heads), scan(false, 1));
    let summarizing_blocks = blocks([summaries, value_heads, summarize.parts()])?;
    let finishing_blocks = blocks([segments, value_heads, finish.parts()])?;

    let record_bytes = records * value_heads * kernel::RECORD_STRIDE;
    let summary_bytes = summaries * value_heads * kernel::summary_bytes(size);
    let base =
        scratches.allocate(record_bytes + summary_bytes + segments * kernel::SEGMENT_BYTES)?;
    let chunking = Chunking {
        records: base,
        summaries: base + record_bytes as u64,
        segments: base + (record_bytes + summary_bytes) as u64,
        record_count: records as u32,
        summary_count: summaries as u32,
        segment_count: segments as u32,
        segment_chunks: cut.map_or(u32::MAX, |cut| cut.segment_chunks as u32),
        uncut_chunks: cut.map_or(u32::MAX, |cut| cut.uncut_chunks as u32),
    };
    let mut parameters = Parameters { work: job.into(), chunking, ..Parameters::default() };
    if is_hopper {
        let encode = |view: &Tokens, heads| {
            tma::encode(queue, &view.heads, [heads, total_tokens, size], CHUNK as u32, LINE_BYTES)
        };
        parameters.query_map = encode(&job.query, key_heads)?;
        parameters.key_map = encode(&job.key, key_heads)?;
        parameters.value_map = encode(&job.value, value_heads)?;
        parameters.out_map = encode(&job.out, value_heads)?;
    }
    let scanning = |kernel: ScanKernel, blocks| {
        let launch = Launch::new(blocks, kernel.threads(), settings);
        KernelCall {
            kernel,
            launch: Launch { shared_bytes: kernel.shared_bytes(), ..launch },
            parameters,
        }
    };
    // One more block lists the segments.
    let launch = Launch::new(preparing_blocks + 1, kernel::PREPARE_THREADS, settings);
    let launch = Launch { shared_bytes: prepare.shared_bytes(), ..launch };
    // SAFETY: as above.
    unsafe {
        KernelCall { kernel: prepare, launch, parameters }.enqueue(queue)?;
        if cut.is_some() {
            scanning(summarize, summarizing_blocks).enqueue(queue)?;
        }
        scanning(finish, finishing_blocks).enqueue(queue)
    }
}
