//! Chooses between the recurrent kernel and the chunked ones.

use super::job::{Recurrence, Sizes};
use super::{chunked, recurrent};
use crate::cuda::queue::Queue;
use crate::{Error, Result, Settings};

pub(super) const HEAD_SIZES: [usize; 2] = [64, 128];
/// Up to so many tokens, one launch of the recurrent kernel ends before the chunked ones would.
const FEW_TOKENS: usize = 16;
/// The host cannot see how tokens are spread over a ragged batch. So many for each look like decoding.
const FEW_TOKENS_EACH: usize = 4;

/// # Safety
/// As for [`crate::op::Job::run`].
pub(super) unsafe fn run(job: &Recurrence, queue: &Queue, settings: Settings) -> Result<()> {
    let Sizes { sequences, tokens, key_size, value_size, .. } = job.sizes;
    if key_size != value_size || !HEAD_SIZES.contains(&key_size) {
        let found = format!("K = {key_size} and V = {value_size}");
        return Err(Error::unsupported("value", "K = V = 64 or 128 on a GPU", found));
    }
    let few = FEW_TOKENS + job.offsets.map_or(0, |_| FEW_TOKENS_EACH * sequences);
    // Chunks round differently from single tokens, so they would tie bits to the batch.
    let wants_chunks = tokens > few && !settings.batch_invariant;
    // SAFETY: passed on from the caller.
    unsafe {
        if wants_chunks && chunked::takes(job) {
            let resources = queue.resources(&settings)?;
            if resources.has_scratch {
                return chunked::run(job, queue, &resources, settings);
            }
        }
        recurrent::plan(job, settings)?.enqueue(queue)
    }
}
