//! A mixture-of-experts layer on the host, in the same steps as `kernels/moe/`.

use std::iter::repeat_n;
use std::ops::Range;

use super::Layer;
use super::steps::MoeStep;
use super::workspace::{Chain, QuantizedRows, Workspace};
use crate::cpu::{element, lines, threads};
use crate::format::SCALE_BLOCK;
use crate::op::Job;
use crate::ops::quantize::block_scale;
use crate::{Error, Result, Settings};

/// # Safety
/// The layer must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run(layer: &Layer, settings: Settings) -> Result<()> {
    let (_, bytes) = Workspace::at(0, layer, Chain::Unfused);
    let mut memory = Vec::<u32>::new();
    memory.try_reserve_exact(bytes / size_of::<u32>()).map_err(|_| Error::OutOfMemory { bytes })?;
    let (workspace, _) = Workspace::at(memory.as_mut_ptr() as u64, layer, Chain::Unfused);
    // SAFETY: the caller vouches for the layer, and each step reads only rows that an earlier wrote.
    unsafe {
        step(layer, &workspace, MoeStep::SortAndGather);
        workspace.gate_up_job(layer).run(None, settings)?;
        step(layer, &workspace, MoeStep::Activate);
        workspace.down_job(layer).run(None, settings)?;
        step(layer, &workspace, MoeStep::Combine);
    }
    Ok(())
}

/// # Safety
/// Both must describe host memory, and nothing else may use the output or the workspace.
pub(crate) unsafe fn step(layer: &Layer, workspace: &Workspace, step: MoeStep) {
    let steps = Steps { layer, workspace };
    if matches!(step, MoeStep::Sort | MoeStep::SortAndGather) {
        steps.sort();
    }
    match step {
        MoeStep::Sort => {}
        MoeStep::Gather | MoeStep::SortAndGather => {
            steps.for_each_block(layer.hidden, Steps::gather)
        }
        MoeStep::Activate => steps.for_each_block(layer.intermediate, Steps::activate),
        MoeStep::Combine => steps.for_each_block(layer.hidden, Steps::combine),
    }
}

/// Exists only within [`step`], whose caller vouches for every access here.
struct Steps<'a> {
    layer: &'a Layer,
    workspace: &'a Workspace,
}

impl Steps<'_> {
    fn row_of_slot(&self, token: usize, slot: usize) -> *mut u32 {
        (self.workspace.slot_rows as *mut u32).wrapping_add(token * self.layer.top_k + slot)
    }

    /// The token's slots that have rows, with those rows.
    fn live_slots(&self, token: usize) -> impl Iterator<Item = (usize, usize)> {
        // SAFETY: the table has an entry for each slot.
        let row = move |slot| unsafe { *self.row_of_slot(token, slot) } as usize;
        let slots = (0..self.layer.top_k).map(move |slot| (slot, row(slot)));
        slots.filter(|&(_, row)| row < self.workspace.placement.rows)
    }

    fn local_expert(&self, token: usize, slot: usize) -> Option<usize> {
        let Layer { ids, first_expert, experts, .. } = *self.layer;
        // SAFETY: the slot lies within the ids.
        let id = unsafe { element::read_index(&ids, [token, slot]) };
        usize::try_from(id).ok()?.checked_sub(first_expert).filter(|&expert| expert < experts)
    }

    fn sort(&self) {
        let (&Layer { tokens, top_k, experts, .. }, placement) =
            (self.layer, self.workspace.placement);
        let slots = || (0..tokens).flat_map(|token| (0..top_k).map(move |slot| (token, slot)));
        let mut next_rows = vec![0; experts + 1];
        for expert in slots().filter_map(|(token, slot)| self.local_expert(token, slot)) {
            next_rows[expert] += 1;
        }
        let mut start = 0;
        for (expert, entry) in next_rows.iter_mut().enumerate() {
            // SAFETY: there is an offset for each expert, and one more.
            unsafe { *(self.workspace.offsets as *mut u32).add(expert) = start as u32 };
            let count: usize = std::mem::replace(entry, start);
            start += count.max(placement.least_rows).next_multiple_of(placement.alignment);
        }
        for (token, slot) in slots() {
            let row = self.local_expert(token, slot).map_or(u32::MAX, |expert| {
                next_rows[expert] += 1;
                next_rows[expert] as u32 - 1
            });
            // SAFETY: the table has an entry for each slot.
            unsafe { *self.row_of_slot(token, slot) = row };
        }
    }

    /// Shares out the pairs of a token and a block of columns.
    fn for_each_block(&self, cols: usize, task: fn(&Self, usize, Range<usize>)) {
        let workers = repeat_n((), threads::worthwhile(self.layer.slots() * cols));
        let counts = [1, self.layer.tokens, cols.div_ceil(SCALE_BLOCK)];
        threads::for_each(counts, workers, |(), [_, token, block]| {
            task(self, token, lines::piece(block, SCALE_BLOCK, cols));
        });
    }

    fn store(&self, target: &QuantizedRows, row: usize, col: usize, values: &[f32], scale: f32) {
        let matrix_rows = self.workspace.placement.matrix_rows;
        let entry = [row / matrix_rows, row % matrix_rows, col / SCALE_BLOCK];
        // SAFETY: the row is within the buffers, and no other slot has it.
        unsafe {
            lines::write(&target.values, [0, row, col], values);
            lines::write(&target.scales, entry, &[scale]);
        }
    }

    fn gather(&self, token: usize, cols: Range<usize>) {
        let (x, line) = (&self.layer.x, &mut [0.0; SCALE_BLOCK][..cols.len()]);
        // SAFETY: the block lies within the tokens, and its scale within theirs.
        let scale = unsafe {
            lines::read(&x.values, [0, token, cols.start], line);
            x.scales.map(|scales| {
                let entry = [0, token / scales.rows_per_scale(), cols.start / SCALE_BLOCK];
                lines::read_one(&scales.entries, entry)
            })
        };
        let scale = scale.unwrap_or_else(|| divide_by_scale(line));
        for (_, row) in self.live_slots(token) {
            self.store(&self.workspace.gathered, row, cols.start, line, scale);
        }
    }

    fn activate(&self, token: usize, cols: Range<usize>) {
        let (gating, projected) = (&self.layer.gating, &self.workspace.projected);
        let (gates, ups) =
            (&mut [0.0; SCALE_BLOCK][..cols.len()], &mut [0.0; SCALE_BLOCK][..cols.len()]);
        for (_, row) in self.live_slots(token) {
            // SAFETY: both blocks lie within the row.
            unsafe {
                lines::read(projected, [0, row, gating.first_gate as usize + cols.start], gates);
                lines::read(projected, [0, row, gating.first_up as usize + cols.start], ups);
            }
            for (value, up) in gates.iter_mut().zip(&*ups) {
                let gate = value.clamp(f32::NEG_INFINITY, gating.limit);
                *value = gate / (1.0 + (-gate).exp()) * up.clamp(-gating.limit, gating.limit);
            }
            let scale = divide_by_scale(gates);
            self.store(&self.workspace.activated, row, cols.start, gates, scale);
        }
    }

    fn combine(&self, token: usize, cols: Range<usize>) {
        let (sums, line) =
            (&mut [0.0; SCALE_BLOCK][..cols.len()], &mut [0.0; SCALE_BLOCK][..cols.len()]);
        // SAFETY: the blocks lie within their matrices, and no other task has that of the output.
        unsafe {
            for (slot, row) in self.live_slots(token) {
                let weight = lines::read_one(&self.layer.weights, [0, token, slot]);
                lines::read(&self.workspace.results, [0, row, cols.start], line);
                sums.iter_mut()
                    .zip(&*line)
                    .for_each(|(sum, &value)| *sum = weight.mul_add(value, *sum));
            }
            lines::write(&self.layer.out, [0, token, cols.start], sums);
        }
    }
}

/// Readies one block for rounding to E4M3, and returns its scale.
fn divide_by_scale(block: &mut [f32]) -> f32 {
    let amax = block.iter().map(|value| value.abs()).max_by(f32::total_cmp);
    let scale = block_scale(amax.unwrap_or(0.0), false);
    let reciprocal = 1.0 / scale;
    block.iter_mut().for_each(|value| *value *= reciprocal);
    scale
}
