//! A mixture-of-experts layer on the host, in the same steps as `kernels/moe/`.

use std::iter::repeat_n;
use std::ops::Range;

use super::layer::Layer;
use super::rows::{RowFormat, Rows};
use super::sequence::Sequence;
use super::steps::MoeStep;
use super::workspace::{Chain, Workspace};
use crate::cpu::{element, lines, threads};
use crate::format::{MX_BLOCK, PER_WORD, SCALE_BLOCK};
use crate::ops::gemm::Gating;
use crate::ops::quantize::{block_scale, mx_scale};
use crate::tensor::Matrices;
use crate::{DType, Error, Result, ScaleRule, Settings};

/// # Safety
/// The layer must describe host memory, with an output that nothing else uses.
pub(crate) unsafe fn run(layer: &Layer, settings: Settings) -> Result<()> {
    let (_, bytes) = Workspace::at(0, layer, Chain::Unfused);
    let mut memory = Vec::<u32>::new();
    memory.try_reserve_exact(bytes / size_of::<u32>()).map_err(|_| Error::OutOfMemory { bytes })?;
    let (workspace, _) = &Workspace::at(memory.as_mut_ptr() as u64, layer, Chain::Unfused);
    // SAFETY: the caller vouches for the layer, and the buffers are this call's own.
    unsafe { Sequence { queue: None, settings, layer, workspace }.run() }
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
        let row = move |slot| match self.layer.is_dense {
            true => token,
            // SAFETY: the table has an entry for each slot.
            false => unsafe { *self.row_of_slot(token, slot) as usize },
        };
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
        let workers =
            repeat_n((), threads::worthwhile(self.layer.slots().max(self.layer.tokens) * cols));
        let counts = [1, self.layer.tokens, cols.div_ceil(SCALE_BLOCK)];
        threads::for_each(counts, workers, |(), [_, token, block]| {
            task(self, token, lines::piece(block, SCALE_BLOCK, cols));
        });
    }

    fn store(&self, target: &Rows, row: usize, col: usize, values: &[f32], scales: &Scales) {
        let matrix_rows = self.workspace.placement.matrix_rows;
        // SAFETY: the row is within the buffers, and no other slot has it.
        unsafe { lines::write(&target.values, [0, row, col], values) };
        let entry = |block| [row / matrix_rows, row % matrix_rows, col / block];
        match *scales {
            Scales::None => {}
            // SAFETY: likewise.
            Scales::Fp8(scale) => unsafe {
                lines::write(&target.scales, entry(SCALE_BLOCK), &[scale])
            },
            Scales::Mxfp8(codes) => {
                let [matrix, row, first] = entry(MX_BLOCK);
                let address = target.scales.address_of(matrix, row, first) as *mut u8;
                // SAFETY: likewise, and the row's scales are padded to whole words.
                unsafe { address.cast::<[u8; PER_WORD]>().write(codes) };
            }
        }
    }

    fn gather(&self, token: usize, cols: Range<usize>) {
        let (x, line) = (&self.layer.x, &mut [0.0; SCALE_BLOCK][..cols.len()]);
        // SAFETY: the block lies within the tokens, and its scale within theirs.
        let given = unsafe {
            lines::read(&x.values, [0, token, cols.start], line);
            x.scales.map(|scales| {
                let (row, per_scale) = (token / scales.rows_per_scale(), scales.k_per_scale());
                if scales.dtype() == DType::F32 {
                    let entry = [0, row, cols.start / per_scale];
                    return Scales::Fp8(lines::read_one(&scales.entries, entry));
                }
                let mut codes = [0; PER_WORD];
                for (code, col) in codes.iter_mut().zip(cols.clone().step_by(per_scale)) {
                    *code = *(scales.entries.address_of(0, row, col / per_scale) as *const u8);
                }
                Scales::Mxfp8(codes)
            })
        };
        let target = &self.workspace.gathered;
        let scales = given.unwrap_or_else(|| Scales::divide(target.format, line));
        for (_, row) in self.live_slots(token) {
            self.store(target, row, cols.start, line, &scales);
        }
    }

    fn weight(&self, token: usize, slot: usize) -> f32 {
        // SAFETY: the slot lies within the weights.
        unsafe { lines::read_one(&self.layer.weights, [0, token, slot]) }
    }

    /// Adds to `line` the bias of a live slot's expert, from `col` on.
    fn add_bias(&self, bias: Option<Matrices>, [token, slot, col]: [usize; 3], line: &mut [f32]) {
        let Some(bias) = bias else { return };
        let Some(expert) = self.local_expert(token, slot) else { return };
        let terms = &mut [0.0; SCALE_BLOCK][..line.len()];
        // SAFETY: the bias has a row for each expert, as wide as what it is added to.
        unsafe { lines::read(&bias, [0, expert, col], terms) };
        line.iter_mut().zip(&*terms).for_each(|(value, term)| *value += term);
    }

    fn activate(&self, token: usize, cols: Range<usize>) {
        let (layer, target) = (self.layer, &self.workspace.activated);
        let Gating { first_gate, first_up, .. } = layer.gating();
        let (gates, ups) =
            (&mut [0.0; SCALE_BLOCK][..cols.len()], &mut [0.0; SCALE_BLOCK][..cols.len()]);
        for (slot, row) in self.live_slots(token) {
            for (first, line) in [(first_gate, &mut *gates), (first_up, &mut *ups)] {
                let own_columns = |both: Matrices| Matrices {
                    address: both.address_of(0, 0, first as usize),
                    col_stride: both.col_stride * (1 + usize::from(layer.is_interleaved)),
                    ..both
                };
                let projected = own_columns(self.workspace.projected);
                // SAFETY: the block lies within the row.
                unsafe { lines::read(&projected, [0, row, cols.start], line) };
                if layer.weighs_input {
                    let weight = self.weight(token, slot);
                    line.iter_mut().for_each(|value| *value *= weight);
                }
                self.add_bias(layer.gate_up.bias.map(own_columns), [token, slot, cols.start], line);
            }
            layer.activation.apply(layer.limit, gates, ups);
            let scales = Scales::divide(target.format, gates);
            self.store(target, row, cols.start, gates, &scales);
        }
    }

    fn combine(&self, token: usize, cols: Range<usize>) {
        let (layer, results) = (self.layer, &self.workspace.results);
        let (sums, line) =
            (&mut [0.0; SCALE_BLOCK][..cols.len()], &mut [0.0; SCALE_BLOCK][..cols.len()]);
        let mut add = |weight: f32, line: &[f32]| {
            sums.iter_mut().zip(line).for_each(|(sum, &value)| *sum = weight.mul_add(value, *sum));
        };
        // SAFETY: the blocks lie within their matrices, and no other task has that of the output.
        unsafe {
            for (slot, row) in self.live_slots(token) {
                lines::read(results, [0, row, cols.start], line);
                self.add_bias(layer.down.bias, [token, slot, cols.start], line);
                add(if layer.weighs_input { 1.0 } else { self.weight(token, slot) }, line);
            }
            if let Some(shared) = &layer.shared {
                lines::read(results, [0, layer.slots() + token, cols.start], line);
                add(shared.weights.map_or(1.0, |row| lines::read_one(&row, [0, 0, token])), line);
            }
            lines::write(&layer.out, [0, token, cols.start], sums);
        }
    }
}

/// Those of up to 128 values of a row.
enum Scales {
    None,
    Fp8(f32),
    Mxfp8([u8; PER_WORD]),
}

impl Scales {
    /// Readies the values for rounding to the format.
    fn divide(format: RowFormat, values: &mut [f32]) -> Self {
        let amax = |block: &[f32]| {
            block.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap_or(0.0)
        };
        let multiply = |block: &mut [f32], by: f32| block.iter_mut().for_each(|value| *value *= by);
        match format {
            RowFormat::Plain(_) => Self::None,
            RowFormat::Fp8 => {
                let scale = block_scale(amax(values), false);
                multiply(values, 1.0 / scale);
                Self::Fp8(scale)
            }
            RowFormat::Mxfp8 => {
                let mut codes = [0; PER_WORD];
                for (code, block) in codes.iter_mut().zip(values.chunks_mut(MX_BLOCK)) {
                    let scale = mx_scale(amax(block).to_bits(), DType::E4M3, ScaleRule::Ceil);
                    let (bits, reciprocal) = scale.unwrap_or((u8::MAX, f32::NAN));
                    multiply(block, reciprocal);
                    *code = bits;
                }
                Self::Mxfp8(codes)
            }
        }
    }
}
