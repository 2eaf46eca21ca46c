//! The wgmma unit. Each warp queues its 16 rows of a product, and computes them when it waits.

use std::collections::{HashMap, VecDeque};
use std::sync::LazyLock;

use super::matrix_layout::MatrixLayout;
use crate::fault::Result;
use crate::machine::registers::{Registers, Row, Slot};
use crate::memory::{Chunk, SharedMemory, read_value, spoil_changes};
use crate::number::Format;
use crate::simd::{canonical_bits, multiply_16x4};

/// Every wgmma takes this many bytes of K from each row.
const DEPTH_BYTES: usize = 32;

/// Some rows of A or B, as the chunks that hold them.
pub struct Tile {
    /// K-major: two chunks for each row. MN-major: sixteen chunks for each eight rows.
    chunks: Vec<Chunk>,
    mn_major: bool,
    /// Where the chunks lie, for as long as the unit may still read them.
    pub offsets: Vec<usize>,
}

impl Tile {
    /// Starts reading `count` rows from row `first` of the matrix that `descriptor` describes.
    pub fn from_shared(
        shared: &SharedMemory,
        descriptor: u64,
        mn_major: bool,
        first: usize,
        count: usize,
    ) -> Result<Self> {
        let layout = MatrixLayout::of_wgmma(descriptor)?;
        let offsets = match mn_major {
            true => layout.mn_major(first / 8..(first + count) / 8, 16),
            false => layout.k_major(first..first + count, 2),
        };
        Ok(Self { chunks: shared.chunks(&offsets)?, mn_major, offsets })
    }

    /// Sixteen rows of A, from the four registers of each lane.
    pub fn from_fragments(fragments: [&Row; 4]) -> Self {
        let mut chunks = vec![[0; 16]; 32];
        for (index, fragment) in fragments.into_iter().enumerate() {
            for (lane, word) in fragment.iter().enumerate() {
                let row = lane / 4 + 8 * (index % 2);
                chunks[2 * row + index / 2][4 * (lane % 4)..][..4]
                    .copy_from_slice(&word.to_le_bytes());
            }
        }
        Self { chunks, mn_major: false, offsets: Vec::new() }
    }

    fn finish_reading(&mut self, shared: &SharedMemory) -> Result<()> {
        spoil_changes(&mut self.chunks, &shared.chunks(&std::mem::take(&mut self.offsets))?);
        Ok(())
    }

    /// The values, row by row.
    fn decode(&self, format: Format) -> Vec<f32> {
        static E4M3: LazyLock<[f32; 256]> =
            LazyLock::new(|| std::array::from_fn(|code| Format::E4m3.decode(code as u64) as f32));
        let bytes = self.chunks.as_flattened();
        let values: Vec<f32> = if format == Format::E4m3 {
            let table = &*E4M3;
            bytes.iter().map(|&code| table[usize::from(code)]).collect()
        } else {
            let codes = bytes.chunks_exact(format.bits() as usize / 8);
            codes.map(|code| format.decode(read_value(code)) as f32).collect()
        };
        if !self.mn_major {
            return values;
        }
        let at = |row: usize, k: usize| values[row / 8 * 128 + k * 8 + row % 8];
        (0..values.len()).map(|index| at(index / 16, index % 16)).collect()
    }
}

/// Decoded B tiles by descriptor. Every warp multiplies by the same ones, and decoding a tile
/// costs more than using it.
#[derive(Default)]
pub struct TileCache(HashMap<(u64, Format, bool), DecodedTile>);

#[derive(Default)]
struct DecodedTile {
    chunks: Vec<Chunk>,
    values: Vec<f32>,
}

impl TileCache {
    fn decode(&mut self, descriptor: u64, tile: Tile, format: Format) -> &[f32] {
        let DecodedTile { chunks, values } =
            self.0.entry((descriptor, format, tile.mn_major)).or_default();
        if *chunks != tile.chunks {
            *values = tile.decode(format);
            *chunks = tile.chunks;
        }
        values
    }
}

pub struct Product {
    pub a: Tile,
    pub b: Tile,
    pub b_descriptor: u64,
    pub format: Format,
    pub sign: f32,
    pub accumulate: bool,
    pub accumulators: Vec<Slot>,
}

impl Product {
    fn compute(self, registers: &mut Registers, cache: &mut TileCache) {
        let depth = DEPTH_BYTES * 8 / self.format.bits() as usize;
        let mut a = [[0.0; 16]; DEPTH_BYTES];
        for (row, values) in self.a.decode(self.format).chunks_exact(depth).enumerate() {
            for (column, value) in a.iter_mut().zip(values) {
                column[row] = self.sign * value;
            }
        }
        let b = cache.decode(self.b_descriptor, self.b, self.format);
        // Of each eight columns, lane l holds 2 (l % 4) and the next, in rows l / 4 and l / 4 + 8.
        for (slots, b) in self.accumulators.chunks_exact(4).zip(b.chunks_exact(8 * depth)) {
            for odd in 0..2 {
                let columns = std::array::from_fn(|pair| &b[(2 * pair + odd) * depth..][..depth]);
                let product = multiply_16x4(&a[..depth], columns);
                for half in 0..2 {
                    let totals = registers.row_mut(slots[2 * half + odd]);
                    if !self.accumulate {
                        totals.fill(0);
                    }
                    for (row, totals) in totals.chunks_exact_mut(4).enumerate() {
                        for (total, column) in totals.iter_mut().zip(&product) {
                            *total =
                                canonical_bits(f32::from_bits(*total) + column[8 * half + row]);
                        }
                    }
                }
            }
        }
    }
}

pub enum Work {
    Product(Box<Product>),
    /// A `mov` from an accumulator in flight. The compiler emits these between wgmmas, and the
    /// assembler turns them into a renaming, so the copy follows the value.
    Move {
        from: Slot,
        to: Slot,
        lanes: u32,
    },
}

/// One warp's wgmma groups, numbered from 1.
#[derive(Default)]
pub struct WgmmaQueue {
    /// In order of group.
    work: VecDeque<(u32, Work)>,
    pub committed: u32,
    pub has_fenced: bool,
}

impl WgmmaQueue {
    pub fn push(&mut self, group: u32, work: Work) {
        let place = self.work.partition_point(|(queued, _)| *queued <= group);
        self.work.insert(place, (group, work));
    }

    /// Ends the reads of shared memory by the groups up to `last`.
    pub fn finish_reading(&mut self, last: u32, shared: &SharedMemory) -> Result<()> {
        for (_, work) in self.work.iter_mut().take_while(|(group, _)| *group <= last) {
            if let Work::Product(product) = work {
                product.a.finish_reading(shared)?;
                product.b.finish_reading(shared)?;
            }
        }
        Ok(())
    }

    /// Writes the results of the groups up to `last`.
    pub fn retire(&mut self, last: u32, registers: &mut Registers, cache: &mut TileCache) {
        let count = self.work.partition_point(|(group, _)| *group <= last);
        for (_, work) in self.work.drain(..count) {
            match work {
                Work::Product(product) => product.compute(registers, cache),
                Work::Move { from, to, lanes } => {
                    registers.set_row(to, lanes, &{ *registers.row(from) })
                }
            }
        }
        registers.release(last);
    }
}
