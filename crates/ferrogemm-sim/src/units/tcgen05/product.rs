//! What one `tcgen05.mma` reads and computes.

use std::array::from_fn;
use std::ops::Range;

use super::descriptor::{Descriptor, Side};
use super::memory::{Access, LANES, TensorMemory, Use, split_address};
use super::{Held, SharedRead};
use crate::fault::{Result, ensure};
use crate::machine::cluster::Cluster;
use crate::number::Format;
use crate::simd::{canonical_bits, multiply_16x4};
use crate::units::matrix_layout::MatrixLayout;

/// The operands of the instruction, as its thread gave them.
pub struct Operands {
    pub accumulator: u64,
    pub matrices: [u64; 2],
    pub scales: [u64; 2],
    pub accumulate: bool,
}

pub struct Product {
    shape: Descriptor,
    ranks: Range<usize>,
    /// For each block, its own rows of A and its share of B's columns.
    a: Vec<SharedRead>,
    b: Vec<SharedRead>,
    /// The lane where each 16 rows of a block start.
    first_lanes: Vec<usize>,
    first_column: usize,
    scale_columns: [usize; 2],
    accumulate: bool,
}

impl Product {
    pub fn reads(&self) -> impl Iterator<Item = &SharedRead> {
        self.a.iter().chain(&self.b)
    }

    pub fn issue(
        cluster: &Cluster,
        ranks: Range<usize>,
        shape: Descriptor,
        operands: Operands,
    ) -> Result<Self> {
        let read = |descriptor: u64, side: Side, rows: usize| -> Result<Vec<SharedRead>> {
            let (layout, rows) = (MatrixLayout::of_tcgen05(descriptor)?, rows / ranks.len());
            let offsets = match side.mn_major {
                true => layout.mn_major(0..2 * rows / shape.depth, shape.depth),
                false => layout.k_major(0..rows, 2),
            };
            let start = |rank| SharedRead::start(rank, cluster.shared(rank)?, offsets.clone());
            ranks.clone().map(start).collect()
        };
        // 64 rows take half of each warp's lanes.
        let (lane, first_column) = split_address(operands.accumulator);
        let step = 16 * LANES * ranks.len() / shape.m;
        let is_aligned = lane % 16 == 0 && lane < step;
        ensure!(is_aligned, Misaligned, "an accumulator of {} rows at lane {lane}", shape.m);
        let scales = operands.scales.map(split_address);
        ensure!(
            scales.iter().all(|&(lane, _)| lane == 0),
            Misaligned,
            "scales must start at lane 0"
        );
        Ok(Self {
            a: read(operands.matrices[0], shape.a, shape.m)?,
            b: read(operands.matrices[1], shape.b, shape.n)?,
            shape,
            ranks,
            first_lanes: (lane..LANES).step_by(step).collect(),
            first_column,
            scale_columns: scales.map(|(_, column)| column),
            accumulate: operands.accumulate,
        })
    }

    /// What it holds of each block's tensor memory until it completes.
    pub fn accesses(&self, thread: usize) -> Held {
        let lane_groups = self.first_lanes.iter().map(|lane| 1 << (lane / 16)).sum();
        let access = |what, first, count| Access {
            thread,
            what,
            lane_groups,
            columns: first..first + count,
        };
        let mut each = vec![access(Use::Accumulator, self.first_column, self.shape.n)];
        if self.shape.scales > 0 {
            each.push(access(Use::Scales, self.scale_columns[0], LANES / 32));
            each.push(access(Use::Scales, self.scale_columns[1], self.shape.n.div_ceil(32)));
        }
        self.ranks
            .clone()
            .flat_map(|rank| each.iter().map(move |one| (rank, one.clone())))
            .collect()
    }

    pub fn compute(mut self, cluster: &mut Cluster) -> Result<()> {
        let mut b = Vec::new();
        for share in std::mem::take(&mut self.b) {
            b.extend(self.rows(share, self.shape.b, cluster)?);
        }
        for (rank, a) in self.ranks.clone().zip(std::mem::take(&mut self.a)) {
            let a = self.rows(a, self.shape.a, cluster)?;
            self.add_to(&mut cluster.tcgen05.memories[rank], &a, &b);
        }
        Ok(())
    }

    /// The values, row by row.
    fn rows(&self, read: SharedRead, side: Side, cluster: &Cluster) -> Result<Vec<f32>> {
        let values = side.element.decode(&read.finish(cluster)?);
        if !side.mn_major {
            return Ok(values);
        }
        let (depth, group) = (self.shape.depth, self.shape.depth / 2);
        let at = |row: usize, k: usize| values[(row / group * depth + k) * group + row % group];
        Ok((0..values.len()).map(|index| at(index / depth, index % depth)).collect())
    }

    /// Scale `block` of each of the rows of A (0) or B (1). Each 32 rows take a column, and the
    /// four quarters of the lanes must hold the same: any of them may be the one that is read.
    fn scales(&self, memory: &TensorMemory, which: usize, rows: usize, block: usize) -> Vec<f64> {
        let shift = 8 * ([self.shape.a, self.shape.b][which].first_scale + block);
        let scale = |row: usize| {
            let column = &memory.cells[self.scale_columns[which] + row / 32];
            let [code, copies @ ..] =
                [0, 32, 64, 96].map(|at| (column[at + row % 32] >> shift) as u8);
            match code {
                _ if copies != [code; 3] => f64::NAN,
                0..0x80 if self.shape.has_e4m3_scales => Format::E4m3.decode(code.into()),
                0..=0xfe if !self.shape.has_e4m3_scales => 2f64.powi(i32::from(code) - 127),
                _ => f64::NAN,
            }
        };
        (0..rows).map(scale).collect()
    }

    fn add_to(&self, memory: &mut TensorMemory, a: &[f32], b: &[f32]) {
        let Descriptor { n, depth, sign, scales, .. } = self.shape;
        let block_depth = depth / scales.max(1);
        for block in 0..scales.max(1) {
            let scales = (scales > 0)
                .then(|| (self.scales(memory, 0, LANES, block), self.scales(memory, 1, n, block)));
            let first_k = block * block_depth;
            for (rows, &lane) in a.chunks_exact(16 * depth).zip(&self.first_lanes) {
                let a: Vec<[f32; 16]> = (first_k..first_k + block_depth)
                    .map(|k| from_fn(|row| sign * rows[row * depth + k]))
                    .collect();
                for first in (0..n).step_by(4) {
                    let columns = from_fn(|at| &b[(first + at) * depth + first_k..][..block_depth]);
                    for (column, mut sums) in (first..).zip(multiply_16x4(&a, columns)) {
                        if let Some((of_a, of_b)) = &scales {
                            for (sum, of_a) in sums.iter_mut().zip(&of_a[lane..]) {
                                *sum = (f64::from(*sum) * of_a * of_b[column]) as f32;
                            }
                        }
                        let totals = &mut memory.cells[self.first_column + column][lane..lane + 16];
                        if !self.accumulate && block == 0 {
                            totals.fill(0);
                        }
                        for (total, sum) in totals.iter_mut().zip(sums) {
                            *total = canonical_bits(f32::from_bits(*total) + sum);
                        }
                    }
                }
            }
        }
    }
}
