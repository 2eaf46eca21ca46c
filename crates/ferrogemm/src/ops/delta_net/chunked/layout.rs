//! The chunked kernels see all sequences as one run of tokens, in a layout that TMA can address.

use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratches;
use crate::kernel::{repack, tma};
use crate::ops::delta_net::job::{Recurrence, Tokens};
use crate::tensor::{Matrices, check};
use crate::{Result, Settings};

/// The length of the tensors' own axis of sequences.
fn batch(job: &Recurrence) -> usize {
    if job.offsets.is_some() { 1 } else { job.sizes.sequences }
}

pub(super) fn total_tokens(job: &Recurrence) -> usize {
    batch(job) * job.sizes.tokens
}

fn repeats(job: &Recurrence, view: &Tokens, heads: usize) -> bool {
    (heads > 1 && view.heads.batch_stride == 0) || (batch(job) > 1 && view.sequence_stride == 0)
}

fn is_addressable(job: &Recurrence, view: &Tokens) -> bool {
    (batch(job) == 1 || view.sequence_stride == job.sizes.tokens * view.heads.row_stride)
        && tma::is_addressable(&view.heads, total_tokens(job), job.sizes.key_size)
}

/// Whether the chunked kernels can do the job, if need be from copies of its inputs.
pub(in crate::ops::delta_net) fn takes(job: &Recurrence) -> bool {
    let (key_heads, value_heads) = (job.sizes.key_heads, job.sizes.value_heads);
    let inputs = [(&job.query, key_heads), (&job.key, key_heads), (&job.value, value_heads)];
    job.value.heads.dtype.size() == 2
        && job.steps.is_none()
        && total_tokens(job) <= check::MAX_AXIS
        && is_addressable(job, &job.out)
        && !inputs.iter().any(|&(view, heads)| repeats(job, view, heads))
}

/// # Safety
/// As for [`crate::op::Job::run`]. The result is valid while the `scratches` are.
pub(super) unsafe fn with_addressable_inputs(
    job: &Recurrence,
    queue: &Queue,
    settings: Settings,
    scratches: &mut Scratches<'_, 4>,
) -> Result<Recurrence> {
    let (batch, tokens, size) = (batch(job), job.sizes.tokens, job.sizes.key_size);
    let mut addressable = |view: Tokens, heads: usize| -> Result<Tokens> {
        if is_addressable(job, &view) {
            return Ok(view);
        }
        let (source, width) = (view.heads, heads * size);
        let address = scratches.allocate(batch * tokens * width * source.dtype.size())?;
        let rows = Matrices { batch_stride: size, ..Matrices::rows(address, source.dtype, width) };
        let copy = Tokens { heads: rows, sequence_stride: tokens * width };
        // SAFETY: passed on from the caller.
        let enqueue = |source, target, shape| unsafe {
            repack::plan(&source, &target, shape, settings)?.enqueue(queue)
        };
        if source.batch_stride == size * source.col_stride {
            let by_sequence =
                |it: Tokens| Matrices { batch_stride: it.sequence_stride, ..it.heads };
            enqueue(by_sequence(view), by_sequence(copy), [batch, tokens, width])?;
        } else {
            for at in 0..batch {
                enqueue(view.of_sequence(at), copy.of_sequence(at), [heads, tokens, size])?;
            }
        }
        Ok(copy)
    };
    Ok(Recurrence {
        query: addressable(job.query, job.sizes.key_heads)?,
        key: addressable(job.key, job.sizes.key_heads)?,
        value: addressable(job.value, job.sizes.value_heads)?,
        ..*job
    })
}
