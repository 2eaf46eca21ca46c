//! Launches attention, after copying any input that its kernel cannot read in place.

use super::job::{AttentionJob, Heads};
use super::parameters::{Broadcast, hopper, portable};
use super::plan::{AttentionPlan, has_vectors, plan};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::cuda::tensor_map::{Swizzle, TensorMap, TensorMapSpec};
use crate::kernel::{LINE_BYTES, repack, tma};
use crate::{Result, Settings};

/// # Safety
/// `job` must describe borrowed views on the queue's device, and have at least one query.
pub(crate) unsafe fn run(queue: &Queue, settings: Settings, job: &AttentionJob) -> Result<()> {
    let resources = queue.resources(&settings)?;
    let AttentionPlan { kernel, launch, work, units, is_paired } = plan(job, &resources, settings)?;
    let (function, tiling) = (queue.gpu.function(&kernel)?, kernel.tiling);

    let readable = |view: Heads| {
        let is_readable =
            has_vectors(&view) && (tiling.is_portable || is_mappable(&view, job.head_size));
        if is_readable {
            Ok((view, None))
        } else {
            // SAFETY: passed on from the caller.
            unsafe { pack(queue, settings, view, job.head_size) }
        }
    };
    let (query, _query_copy) = readable(job.query)?;
    // Without keys, the queries lend an address. Nothing read through it reaches a result.
    let stand_in = Heads { shape: [1; 3], strides: [0; 3], ..query };
    let operand = |view: Heads| readable(if view.shape[2] == 0 { stand_in } else { view });
    let ((key, _key_copy), (value, _value_copy)) = (operand(job.key)?, operand(job.value)?);

    if tiling.is_portable {
        let [query, key, value] = [query, key, value].map(Into::into);
        // SAFETY: the parameters describe validated views, and scratch that outlives the kernel.
        return unsafe {
            queue.launch(function, &launch, &portable::Parameters { query, key, value, work })
        };
    }
    let steps = |view: &Heads| Broadcast {
        batch: (view.strides[0] > 0).into(),
        head: (view.strides[1] > 0).into(),
    };
    let parameters = hopper::Parameters {
        query_map: encode(queue, &query, job.head_size, tiling.rows)?,
        key_map: encode(queue, &key, job.head_size, tiling.keys())?,
        value_map: encode(queue, &value, job.head_size, tiling.keys())?,
        work,
        units,
        is_paired: is_paired.into(),
        query_steps: steps(&query),
        key_steps: steps(&key),
        value_steps: steps(&value),
        mapped_keys: value.shape[2] as i32,
    };
    // SAFETY: as above.
    unsafe { queue.launch(function, &launch, &parameters) }
}

fn is_mappable(view: &Heads, head_size: usize) -> bool {
    let is_addressable =
        |view: Heads| tma::is_addressable(&view.stack(0), view.shape[2], head_size);
    is_addressable(*view) && is_addressable(view.with_axes_swapped(0, 1))
}

/// The map of a mappable view, for boxes of `box_rows` lines.
fn encode(queue: &Queue, view: &Heads, head_size: usize, box_rows: u32) -> Result<TensorMap> {
    let size = view.dtype.size();
    // An axis of length one is never stepped along, but still needs a legal stride.
    let [batch, head, row] = [0, 1, 2].map(|axis| match view.strides[axis] {
        0 => (1, (head_size * size) as u64),
        stride => (view.shape[axis] as u64, (stride * size) as u64),
    });
    queue.gpu.tensor_map(&TensorMapSpec {
        address: view.address,
        dtype: view.dtype,
        rank: 4,
        sizes: [head_size as u64, row.0, head.0, batch.0, 0],
        strides: [row.1, head.1, batch.1, 0],
        box_sizes: [LINE_BYTES / size as u32, box_rows, 1, 1, 0],
        swizzle: Swizzle::Bytes128,
        l2_fill_bytes: 128,
    })
}

/// A row-major copy of a non-empty view, in which broadcast batches and heads stay broadcast.
///
/// # Safety
/// The view must be on the queue's device, and outlast the work.
unsafe fn pack(
    queue: &Queue,
    settings: Settings,
    source: Heads,
    head_size: usize,
) -> Result<(Heads, Option<Scratch<'_>>)> {
    let [batch, heads] =
        [0, 1].map(|axis| if source.strides[axis] == 0 { 1 } else { source.shape[axis] });
    let (rows, size) = (source.shape[2], source.dtype.size());
    let bytes = (rows * head_size * size).saturating_mul(batch * heads);
    let scratch = Scratch::new(queue, bytes)?;
    let stride = |count: usize, rows: usize| if count > 1 { rows * head_size } else { 0 };
    let strides = [stride(batch, heads * rows), stride(heads, rows), head_size];
    let copy = Heads { address: scratch.address(), strides, col_stride: 1, ..source };

    // One launch copies three axes, so the loop takes the shorter of the outer two.
    let [from, to] =
        [source, copy].map(|view| if batch > heads { view.with_axes_swapped(0, 1) } else { view });
    for index in 0..batch.min(heads) {
        let plan = repack::plan(
            &from.stack(index),
            &to.stack(index),
            [batch.max(heads), rows, head_size],
            settings,
        )?;
        // SAFETY: the source is a validated view, and scratch is released in stream order.
        unsafe { plan.enqueue(queue)? };
    }
    Ok((copy, Some(scratch)))
}
