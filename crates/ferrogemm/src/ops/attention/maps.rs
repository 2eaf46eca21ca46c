//! The tensor maps of attention on Hopper.

use super::job::{AttentionJob, CacheFormat, Heads, KeyIndex, LATENT_SIZE, ROPE_SIZE};
use super::parameters::{Broadcast, Parameters};
use super::tiling::AttentionTiling;
use crate::Result;
use crate::cuda::queue::Queue;
use crate::cuda::tensor_map::{Swizzle, TensorMap, TensorMapSpec};
use crate::kernel::tma;

/// The 16-bit columns of a swizzled line.
const PANEL_COLS: usize = 64;
/// Smaller boxes are slower than copying row by row.
const LEAST_BOX_ROWS: usize = 16;

pub(super) fn is_mappable(view: &Heads, cols: usize) -> bool {
    let is_addressable = |view: Heads| tma::is_addressable(&view.stack(0), view.shape[2], cols);
    is_addressable(*view) && is_addressable(view.with_axes_swapped(0, 1))
}

/// Parameters with whichever maps the kernel can use, and nothing else.
pub(super) fn encode_all(
    queue: &Queue,
    job: &AttentionJob,
    tiling: &AttentionTiling,
    [query, key, value]: [Heads; 3],
) -> Result<Parameters> {
    let mut parameters = Parameters::default();
    // Each with its columns, and the heads in a box.
    let [keys, values] = match job.rope {
        None => [(key, job.head_size, 1), (value, job.value_size, 1)],
        Some([_, rope]) => {
            let (mut panels, count) = (key, LATENT_SIZE / PANEL_COLS);
            (panels.shape[1], panels.strides[1]) = (count, PANEL_COLS);
            [(panels, PANEL_COLS, count as u32), (rope, ROPE_SIZE, 1)]
        }
    };
    let are_mappable = || [keys, values].iter().all(|(view, cols, _)| is_mappable(view, *cols));
    let Some(box_rows) = box_rows(job, tiling).filter(|_| are_mappable()) else {
        return Ok(parameters);
    };
    let encode_keys = |(view, cols, heads)| encode(queue, &view, cols, [box_rows, heads]);
    (parameters.key_map, parameters.key_steps) = encode_keys(keys)?;
    (parameters.value_map, parameters.value_steps) = encode_keys(values)?;
    if tiling.uses_tma() {
        (parameters.query_map, parameters.query_steps) =
            encode(queue, &query, job.head_size, [tiling.rows, 1])?;
    }
    parameters.work.box_rows = box_rows;
    Ok(Parameters { mapped_keys: value.shape[2] as i32, ..parameters })
}

/// The most keys that neither a step nor a page can part.
fn box_rows(job: &AttentionJob, tiling: &AttentionTiling) -> Option<u32> {
    if tiling.is_clustered() {
        return None;
    }
    let keys = tiling.keys as usize;
    match job.keys {
        _ if tiling.uses_tma() => Some(tiling.keys),
        _ if tiling.is_portable || job.format != CacheFormat::Plain || job.capacity() == 0 => None,
        KeyIndex::Dense | KeyIndex::Ragged(_) => Some(tiling.keys),
        KeyIndex::Paged(pages) => {
            let least = if tiling.is_latent() { keys } else { LEAST_BOX_ROWS };
            let divides =
                |rows: &usize| keys.is_multiple_of(*rows) && pages.size.is_multiple_of(*rows);
            (least..keys + 1).step_by(least).rfind(divides).map(|rows| rows as u32)
        }
        KeyIndex::Sparse(_) => None,
    }
}

/// The map of a mappable view, for boxes of one panel.
fn encode(
    queue: &Queue,
    view: &Heads,
    cols: usize,
    [box_rows, box_heads]: [u32; 2],
) -> Result<(TensorMap, Broadcast)> {
    let size = view.dtype.size();
    // An axis of length one is never stepped along, but still needs a legal stride.
    let [batch, head, row] = [0, 1, 2].map(|axis| match view.strides[axis] {
        0 => (1, (cols * size) as u64),
        stride => (view.shape[axis] as u64, (stride * size) as u64),
    });
    let map = queue.gpu.tensor_map(&TensorMapSpec {
        address: view.address,
        dtype: view.dtype,
        rank: 4,
        sizes: [cols as u64, row.0, head.0, batch.0, 0],
        strides: [row.1, head.1, batch.1, 0],
        box_sizes: [PANEL_COLS as u32, box_rows, box_heads, 1, 0],
        swizzle: Swizzle::Bytes128,
        l2_fill_bytes: 128,
    })?;
    let [batch, head, _] = view.strides.map(|stride| (stride > 0).into());
    Ok((map, Broadcast { batch, head }))
}
