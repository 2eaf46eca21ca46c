//! Prefill in chunks of 64 tokens, on tensor cores: scratch memory and launches.

mod kernel;
mod layout;
mod plan;

use kernel::{CHUNK, Chunking, Parameters, Pass, PrepareKernel, ScanKernel};
pub(super) use layout::takes;
use plan::Plan;

use super::job::{Recurrence, Sizes, Tokens};
use super::parameters::blocks;
use crate::cuda::driver::Launch;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratches;
use crate::device::Resources;
use crate::jit::KernelSpec;
use crate::kernel::{KernelCall, LINE_BYTES, tma};
use crate::{Error, Result, Settings};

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
    let plan = Plan::of(&job.sizes, total_tokens, resources, settings.forced);
    let cut = if let Plan::InTurn { cut, .. } = plan { cut } else { None };
    let summaries = cut.map_or(0, |cut| cut.segments);
    let segments =
        sequences + cut.map_or(0, |cut| total_tokens.div_ceil(CHUNK) / cut.segment_chunks);
    let records = total_tokens / CHUNK + sequences;
    let tasks_per_record = key_heads * (value_heads / key_heads).div_ceil(kernel::PREPARED_HEADS);
    let tasks = blocks([records, tasks_per_record, 1])?;
    let wave = (resources.sms * kernel::PREPARING_GROUPS) as usize;

    let record_bytes = records * value_heads * kernel::RECORD_STRIDE;
    let summary_bytes = summaries * value_heads * kernel::summary_bytes(size);
    let base =
        scratches.allocate(record_bytes + summary_bytes + segments * kernel::SEGMENT_BYTES)?;
    let chunking = Chunking {
        records: base,
        summaries: base + record_bytes as u64,
        segments: base + (record_bytes + summary_bytes) as u64,
        total_tokens: total_tokens as u32,
        tasks_per_record: tasks_per_record as u32,
        wave_tokens: (wave.div_ceil(tasks_per_record) * CHUNK) as u32,
        summary_count: summaries as u32,
        segment_count: segments as u32,
        segment_chunks: cut.map_or(u32::MAX, |cut| cut.segment_chunks as u32),
        uncut_chunks: cut.map_or(u32::MAX, |cut| cut.uncut_chunks as u32),
    };
    let mut parameters = Parameters { work: job.into(), chunking, ..Parameters::default() };
    let (element, is_hopper) = (job.value.heads.dtype, kernel::is_hopper(resources));
    if is_hopper {
        let encode = |view: &Tokens, heads| {
            tma::encode(queue, &view.heads, [heads, total_tokens, size], CHUNK as u32, LINE_BYTES)
        };
        parameters.query_map = encode(&job.query, key_heads)?;
        parameters.key_map = encode(&job.key, key_heads)?;
        parameters.value_map = encode(&job.value, value_heads)?;
        parameters.out_map = encode(&job.out, value_heads)?;
    }
    let scan = |pass, groups, segments, other_blocks: usize| {
        let state_vectors = job.has_state_vectors();
        let kernel =
            ScanKernel { element, size, is_hopper, pass, groups, state_vectors, stages: 1 }
                .with_stages_within(resources.shared_bytes);
        let blocks = blocks([segments, value_heads, kernel.parts()])? + other_blocks as u32;
        let launch = Launch::new(blocks, kernel.threads(), settings);
        let launch = Launch { shared_bytes: kernel.shared_bytes(), ..launch };
        Ok::<_, Error>(KernelCall { kernel, launch, parameters })
    };
    let groups = match plan {
        Plan::InTurn { groups, .. } => groups,
        Plan::Overlapped { preparers } => {
            // SAFETY: as above.
            return unsafe { scan(Pass::Overlap, 1, 1, preparers)?.enqueue(queue) };
        }
    };
    let whole_heads = if is_hopper { size / kernel::GROUP_ROWS } else { 1 };
    let summarize = cut.map(|_| scan(Pass::Summarize, whole_heads, summaries, 0)).transpose()?;
    let finish = scan(Pass::Finish, groups, segments, 0)?;
    // One more block lists the segments.
    let launch = Launch::new(tasks + 1, kernel::PREPARE_THREADS, settings);
    let kernel = PrepareKernel { element, size, is_hopper };
    let launch = Launch { shared_bytes: kernel.shared_bytes(), ..launch };
    // SAFETY: as above.
    unsafe {
        KernelCall { kernel, launch, parameters }.enqueue(queue)?;
        summarize.iter().chain([&finish]).try_for_each(|call| call.enqueue(queue))
    }
}
