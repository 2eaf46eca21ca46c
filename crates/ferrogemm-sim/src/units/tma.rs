//! The tensor memory accelerator: which bytes a bulk copy moves, and moving them.

use std::ops::Range;

use super::tensor_map::TensorMap;
use crate::fault::{Result, bail, ensure};
use crate::memory::{
    Chunk, GlobalMemory, POISON, SharedMemory, check_alignment, read_value, spoil_changes, swizzle,
    write_value,
};
use crate::number::{Format, Rounding, sticky_sum};

/// The part of a copy that is contiguous in global memory and inside the tensor.
struct Run {
    address: u64,
    /// Its place in the packed box.
    bytes: Range<usize>,
}

/// Pairs a packed box with its places in global and shared memory.
pub struct Transfer {
    runs: Vec<Run>,
    /// The shared offset of each chunk of the box.
    pub offsets: Vec<usize>,
    /// Whether each chunk holds only 8 of the box's bytes.
    is_padded: bool,
}

impl Transfer {
    pub fn linear(address: u64, offset: usize, bytes: usize) -> Result<Self> {
        check_alignment("a bulk copy's global side", address, 16)?;
        check_alignment("a bulk copy's shared side", offset as u64, 16)?;
        let valid = bytes.is_multiple_of(16) && bytes < 1 << 20;
        ensure!(valid, Undefined, "a bulk copy of {bytes} bytes, no multiple of 16 below 2^20");
        let runs = (bytes > 0).then_some(Run { address, bytes: 0..bytes }).into_iter().collect();
        Ok(Self { runs, offsets: (offset..offset + bytes).step_by(16).collect(), is_padded: false })
    }

    pub fn tiled(map: &TensorMap, corner: &[i64], offset: usize) -> Result<Self> {
        let rank = corner.len();
        ensure!(map.rank == rank as u64, Undefined, "a {rank}-D copy with a {}-D map", map.rank);
        if let Some(bytes) = map.without_padding() {
            ensure!(
                corner[0] % 128 == 0,
                Misaligned,
                "a box of padded FP4 at column {}",
                corner[0]
            );
            let packed = Self::tiled(&bytes, &[&[corner[0] / 2], &corner[1..]].concat(), offset)?;
            let offsets = (offset..offset + 2 * packed.bytes()).step_by(16);
            let offsets = offsets.map(|offset| swizzle(offset, 128)).collect();
            return Ok(Self { runs: packed.runs, offsets, is_padded: true });
        }
        let element = map.element_bytes() as i64;
        let row_bytes = map.box_sizes[0] as usize * element as usize;
        let span = map.swizzle_span();
        if span > 16 && row_bytes < span {
            bail!(Unsupported, "a box row of {row_bytes} bytes under a {span}-byte swizzle");
        }
        check_alignment("a tensor copy's shared side", offset as u64, 128)?;
        check_alignment("a tensor copy's first column", (corner[0] * element) as u64, 16)?;

        let first = corner[0].max(0);
        let end = (corner[0] + map.box_sizes[0] as i64).min(map.sizes[0] as i64);
        let rows = map.box_sizes[1..rank].iter().product::<u64>() as usize;
        ensure!(rows * row_bytes < 1 << 20, OutOfBounds, "the box is larger than shared memory");
        let run = |row: usize| {
            let mut address = map.address.wrapping_add((first * element) as u64);
            let mut rest = row as u64;
            for (axis, start) in corner.iter().enumerate().skip(1) {
                let index = u64::try_from(start + (rest % map.box_sizes[axis]) as i64).ok();
                let index = index.filter(|&index| index < map.sizes[axis])?;
                address = address.wrapping_add(index.wrapping_mul(map.strides[axis - 1]));
                rest /= map.box_sizes[axis];
            }
            let place = |column: i64| row * row_bytes + ((column - corner[0]) * element) as usize;
            (first < end).then(|| Run { address, bytes: place(first)..place(end) })
        };
        let offsets = (offset..offset + rows * row_bytes).step_by(16);
        Ok(Self {
            runs: (0..rows).filter_map(run).collect(),
            offsets: offsets.map(|offset| swizzle(offset, span)).collect(),
            is_padded: false,
        })
    }

    /// What the copy counts on its mbarrier, which leaves out padding.
    pub fn bytes(&self) -> usize {
        self.offsets.len() * if self.is_padded { 8 } else { 16 }
    }

    /// The box, with zeros where it lies outside the tensor.
    pub fn read(&self, global: &GlobalMemory) -> Result<Vec<Chunk>> {
        let mut data = vec![[0; 16]; self.offsets.len()];
        for run in &self.runs {
            let source = global.bytes(run.address, run.bytes.len())?;
            data.as_flattened_mut()[run.bytes.clone()].copy_from_slice(source);
        }
        if self.is_padded {
            let halves = data.as_flattened().chunks_exact(8).take(data.len());
            let pad = |half: &[u8]| std::array::from_fn(|at| *half.get(at).unwrap_or(&POISON));
            return Ok(halves.map(pad).collect());
        }
        Ok(data)
    }
}

/// A copy to global memory. It reads and writes as late as its thread's waits allow.
pub struct BulkStore {
    transfer: Transfer,
    data: Vec<Chunk>,
    /// The format to add in, for a reduction.
    add_as: Option<Format>,
    pub is_reading: bool,
}

impl BulkStore {
    pub fn issue(
        transfer: Transfer,
        add_as: Option<Format>,
        shared: &SharedMemory,
        global: &mut GlobalMemory,
    ) -> Result<Self> {
        ensure!(!transfer.is_padded, Undefined, "a tensor store of padded FP4");
        // Checked now, so that the fault names the store and not a later wait.
        for run in &transfer.runs {
            global.bytes_mut(run.address, run.bytes.len())?;
        }
        let data = shared.chunks(&transfer.offsets)?;
        Ok(Self { transfer, data, add_as, is_reading: true })
    }

    pub fn finish_reading(&mut self, shared: &SharedMemory) -> Result<()> {
        if std::mem::take(&mut self.is_reading) {
            spoil_changes(&mut self.data, &shared.chunks(&self.transfer.offsets)?);
        }
        Ok(())
    }

    pub fn write(self, global: &mut GlobalMemory) -> Result<()> {
        for run in self.transfer.runs {
            let target = global.bytes_mut(run.address, run.bytes.len())?;
            let source = &self.data.as_flattened()[run.bytes];
            let Some(format) = self.add_as else {
                target.copy_from_slice(source);
                continue;
            };
            let size = format.bits() as usize / 8;
            for (total, term) in target.chunks_mut(size).zip(source.chunks(size)) {
                let sum =
                    sticky_sum(format.decode(read_value(total)), format.decode(read_value(term)));
                write_value(total, format.encode(sum, Rounding::NearestEven, false));
            }
        }
        Ok(())
    }
}
