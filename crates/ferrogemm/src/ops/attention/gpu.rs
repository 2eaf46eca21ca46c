//! Launches attention, after copying any input that its kernel cannot read in place.

use super::job::{AttentionJob, Heads, KeyIndex, LATENT_SIZE, ROPE_SIZE};
use super::kernel::MergeKernel;
use super::parameters::Parameters;
use super::plan::{AttentionPlan, has_vectors, plan};
use super::{maps, split};
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratches;
use crate::kernel::narrow::narrow;
use crate::kernel::repack;
use crate::{Result, Settings};

/// Three copies of inputs, or two and the page table. And the parts.
type Memory<'q> = Scratches<'q, 4>;

/// # Safety
/// `job` must describe borrowed views on the queue's device, and have at least one query.
pub(crate) unsafe fn run(queue: &Queue, settings: Settings, job: &AttentionJob) -> Result<()> {
    let mut resources = queue.resources(&settings)?;
    let (AttentionPlan { kernel, standby, launch, mut work }, function) = loop {
        let plan = plan(job, &resources, settings)?;
        let function = queue.gpu.function(&plan.kernel)?;
        match queue.lower_cluster_limit(function, &plan.launch)? {
            Some(limit) => resources.largest_cluster = limit,
            None => break (plan, function),
        }
    };
    let tiling = kernel.tiling;
    // Whatever other lengths would need is loaded too, so that they cause no compile.
    standby.map(|kernel| queue.gpu.function(&kernel)).transpose()?;
    let merger = MergeKernel { element: kernel.element, value_size: tiling.value_size() };
    let may_merge = (tiling.gathers || standby.is_some()) && resources.may_split_k;
    let merge = may_merge.then(|| queue.gpu.function(&merger)).transpose()?;
    let mut memory = Memory::new(queue);

    let mut readable = |view: Heads, cols: usize| {
        if has_vectors(&view) && (!tiling.uses_tma() || maps::is_mappable(&view, cols)) {
            Ok(view)
        } else {
            // SAFETY: passed on from the caller.
            unsafe { pack(queue, settings, view, cols, &mut memory) }
        }
    };
    let query = readable(job.query, if job.rope.is_some() { LATENT_SIZE } else { job.head_size })?;
    let with_key = |[query, key]: [Heads; 2]| readable(query, ROPE_SIZE).map(|query| [query, key]);
    let rope = job.rope.map(with_key).transpose()?;
    // Without keys, the queries lend an address. Nothing read through it reaches a result.
    let stand_in = Heads { shape: [1; 3], strides: [0; 3], ..query };
    let mut operand = |view: Heads, cols: usize| match job.keys {
        _ if job.capacity() == 0 => Ok(stand_in),
        KeyIndex::Dense | KeyIndex::Ragged(_) => readable(view, cols),
        KeyIndex::Paged(_) | KeyIndex::Sparse(_) => Ok(view),
    };
    let (key, value) = (operand(job.key, job.head_size)?, operand(job.value, job.value_size)?);
    if let KeyIndex::Paged(mut pages) | KeyIndex::Sparse(mut pages) = job.keys {
        let shape = [if pages.table.row_stride == 0 { 1 } else { job.sequences }, pages.listed];
        // SAFETY: passed on from the caller.
        unsafe {
            narrow(queue, settings, &mut pages.table, shape, |bytes| memory.allocate(bytes))?
        };
        work.pages = pages.into();
        work.pages.capacity = work.keys;
    }
    let merge = merge.filter(|_| work.split.teams.value > 0);
    if merge.is_some() {
        split::place_parts(&mut work.split, &tiling, |bytes| memory.allocate(bytes))?;
    }
    let [query_rope, key_rope] = rope.map(|rope| rope.map(Into::into)).unwrap_or_default();
    let views = Parameters {
        query: query.into(),
        key: key.into(),
        value: value.into(),
        ..maps::encode_all(queue, job, &tiling, [query, key, value])?
    };
    work.box_rows = views.work.box_rows;
    let parameters = Parameters { query_rope, key_rope, work, ..views };
    // SAFETY: the parameters describe validated views, and scratch that outlives the kernels.
    unsafe {
        queue.launch(function, &launch, &parameters)?;
        merge.map_or(Ok(()), |function| {
            queue.launch(function, &merger.launch(&work.split, settings), &parameters)
        })
    }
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
    memory: &mut Memory<'_>,
) -> Result<Heads> {
    let [batch, heads] =
        [0, 1].map(|axis| if source.strides[axis] == 0 { 1 } else { source.shape[axis] });
    let (rows, size) = (source.shape[2], source.dtype.size());
    let bytes = (rows * head_size * size).saturating_mul(batch * heads);
    let stride = |count: usize, rows: usize| if count > 1 { rows * head_size } else { 0 };
    let strides = [stride(batch, heads * rows), stride(heads, rows), head_size];
    let copy = Heads { address: memory.allocate(bytes)?, strides, col_stride: 1, ..source };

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
    Ok(copy)
}
