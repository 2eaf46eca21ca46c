//! Where a matrix descriptor of wgmma or tcgen05 puts an operand's chunks in shared memory.

use std::ops::Range;

use crate::fault::{Result, bail, ensure};
use crate::memory::swizzle;

#[derive(Clone, Copy)]
pub struct MatrixLayout {
    start: usize,
    leading: usize,
    stride: usize,
    /// The width of the swizzle; 16 without one.
    span: usize,
}

impl MatrixLayout {
    fn new(descriptor: u64, span: usize) -> Result<Self> {
        // The base offset shifts the pattern of a swizzle, so without one it means nothing.
        let is_shifted = span > 16 && (descriptor >> 49) & 7 != 0;
        ensure!(!is_shifted, Unsupported, "a matrix descriptor with a base offset");
        let [start, leading, stride] =
            [0, 16, 32].map(|at| ((descriptor >> at) as usize & 0x3fff) << 4);
        Ok(Self { start, leading, stride, span })
    }

    pub fn of_wgmma(descriptor: u64) -> Result<Self> {
        Self::new(descriptor, [16, 128, 64, 32][(descriptor >> 62) as usize])
    }

    pub fn of_tcgen05(descriptor: u64) -> Result<Self> {
        let has_fixed_bits = (descriptor >> 46) & 7 == 1 && (descriptor >> 53) & 0xff == 0;
        ensure!(has_fixed_bits, Undefined, "{descriptor:#x} is no tcgen05 matrix descriptor");
        ensure!((descriptor >> 52) & 1 == 0, Unsupported, "an absolute leading address");
        let span = match descriptor >> 61 {
            0 => 16,
            1 => bail!(Unsupported, "a swizzle of 32-byte atoms"),
            2 => 128,
            4 => 64,
            6 => 32,
            mode => bail!(Undefined, "a matrix descriptor with swizzle mode {mode}"),
        };
        Self::new(descriptor, span)
    }

    /// The first `chunks`, one or two, of each row.
    pub fn k_major(self, rows: Range<usize>, chunks: usize) -> Vec<usize> {
        let Self { start, leading, stride, span } = self;
        let next_chunk = if span == 16 { leading } else { 16 };
        let mut offsets = Vec::with_capacity(chunks * rows.len());
        for row in rows {
            let base = start + row / 8 * stride + row % 8 * span;
            offsets.extend((0..chunks).map(|chunk| swizzle(base + chunk * next_chunk, span)));
        }
        offsets
    }

    /// For each group of as many rows as a chunk holds, one chunk for each K below `depth`.
    pub fn mn_major(self, groups: Range<usize>, depth: usize) -> Vec<usize> {
        let Self { start, leading, stride, span } = self;
        let (next_rows, next_depth) =
            if span == 16 { (stride, leading) } else { (leading, stride) };
        let mut offsets = Vec::with_capacity(depth * groups.len());
        for group in groups {
            let base = start + group * 16 / span * next_rows + group * 16 % span;
            offsets.extend(
                (0..depth).map(|k| swizzle(base + k / 8 * next_depth + k % 8 * span, span)),
            );
        }
        offsets
    }
}
