//! Tiled tensor maps: the driver's rules for them, and their encoding.

use crate::fault::{Result, bail, ensure};
use crate::memory::{read_value, write_value};

const TAG: u64 = u64::from_le_bytes(*b"TiledMap");
/// Bit 85 of the encoding, where Blackwell has it.
const LARGE_FLAG: u64 = 1 << 21;
const LARGE_BYTES: u64 = 128 << 10;

/// The arguments of `cuTensorMapEncodeTiled`, innermost dimension first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TensorMap {
    /// A `CUtensorMapDataType`.
    pub data_type: u64,
    pub rank: u64,
    pub address: u64,
    pub sizes: [u64; 5],
    /// In bytes, for the dimensions after the first.
    pub strides: [u64; 4],
    pub box_sizes: [u64; 5],
    /// A `CUtensorMapSwizzle`.
    pub swizzle: u64,
    /// The second word of the encoding.
    pub flags: u64,
}

impl TensorMap {
    pub const BYTES: usize = 128;

    /// The data type whose sizes count FP4 values, and whose boxes have a gap after every 16.
    pub const PADDED_FP4: u64 = 14;

    /// For padded FP4, the same tensor and box as plain bytes.
    pub fn without_padding(&self) -> Option<Self> {
        (self.data_type == Self::PADDED_FP4).then(|| {
            let mut bytes = Self { data_type: 0, swizzle: 0, ..self.clone() };
            bytes.sizes[0] /= 2;
            bytes.box_sizes[0] /= 2;
            bytes
        })
    }

    pub fn element_bytes(&self) -> usize {
        [1, 2, 4, 4, 8, 8, 2, 4, 8, 2][self.data_type as usize]
    }

    /// The width of the rows that the swizzle permutes; 16 without a swizzle.
    pub fn swizzle_span(&self) -> usize {
        16 << self.swizzle
    }

    /// Marks the tensor as large whatever its size, as the worst of Blackwell's drivers might.
    pub fn marked_large(self) -> Self {
        Self { flags: self.flags | LARGE_FLAG, ..self }
    }

    /// TMA strays outside a small tensor that is marked as large.
    pub fn check_size_flag(&self) -> Result<()> {
        let bytes = self.without_padding().unwrap_or_else(|| self.clone());
        let outer = self.sizes[1..self.rank as usize].iter().zip(self.strides);
        let last_row: u64 = outer.map(|(size, stride)| size.saturating_sub(1) * stride).sum();
        let span = last_row + bytes.sizes[0] * bytes.element_bytes() as u64;
        ensure!(
            self.flags & LARGE_FLAG == 0 || span >= LARGE_BYTES,
            OutOfBounds,
            "bit 85 is set in the tensor map of only {span} bytes"
        );
        Ok(())
    }

    /// Enforces what the driver documents.
    pub fn validate(&self) -> Result<()> {
        let Self { data_type, rank, address, swizzle, .. } = *self;
        if let Some(bytes) = self.without_padding() {
            let is_whole = self.box_sizes[0] == 128 && self.sizes[0].is_multiple_of(128);
            let is_aligned = self.strides.iter().chain([&address]).all(|step| step % 32 == 0);
            let is_valid = is_whole && is_aligned && swizzle == 3;
            ensure!(
                is_valid,
                InvalidCall,
                "padded FP4 needs boxes of 128 values, aligned to 32 bytes"
            );
            return bytes.validate();
        }
        ensure!(data_type <= 9, Unsupported, "tensor map data type {data_type}");
        ensure!(swizzle <= 3, Unsupported, "tensor map swizzle {swizzle}");
        ensure!((1..=5).contains(&rank), InvalidCall, "tensor map rank {rank} is not in 1..=5");
        ensure!(
            address % 16 == 0,
            InvalidCall,
            "tensor map address {address:#x} is not 16-byte aligned"
        );
        let rank = rank as usize;
        for &size in &self.sizes[..rank] {
            ensure!(
                (1..=1 << 32).contains(&size),
                InvalidCall,
                "tensor map size {size} is not in 1..=2^32"
            );
        }
        for &stride in &self.strides[..rank - 1] {
            let valid = stride % 16 == 0 && stride < 1 << 40;
            ensure!(
                valid,
                InvalidCall,
                "tensor map stride {stride} is no multiple of 16 below 2^40"
            );
        }
        for &size in &self.box_sizes[..rank] {
            ensure!(
                (1..=256).contains(&size),
                InvalidCall,
                "tensor map box size {size} is not in 1..=256"
            );
        }
        let (row, span) = (self.box_sizes[0] as usize * self.element_bytes(), self.swizzle_span());
        ensure!(
            row % 16 == 0,
            InvalidCall,
            "tensor map box row of {row} bytes is no multiple of 16"
        );
        if swizzle != 0 && row > span {
            bail!(InvalidCall, "tensor map box row of {row} bytes exceeds the {span}-byte swizzle");
        }
        Ok(())
    }

    /// Each field with its width in the encoding. All of the map lies in its 128 bytes, so a
    /// kernel can copy and edit it.
    fn fields(&mut self) -> impl Iterator<Item = (&mut u64, usize)> {
        let wide = [&mut self.flags, &mut self.address].into_iter();
        let wide = wide.chain(&mut self.sizes).chain(&mut self.strides);
        let narrow = [&mut self.data_type, &mut self.rank, &mut self.swizzle];
        let narrow = narrow.into_iter().chain(&mut self.box_sizes);
        wide.map(|field| (field, 8)).chain(narrow.map(|field| (field, 4)))
    }

    pub fn encode(mut self) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        write_value(&mut bytes[..8], TAG);
        let mut at = 8;
        for (field, width) in self.fields() {
            write_value(&mut bytes[at..at + width], *field);
            at += width;
        }
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        ensure!(read_value(&bytes[..8]) == TAG, Undefined, "the operand is not a tensor map");
        let mut map = Self::default();
        let mut at = 8;
        for (field, width) in map.fields() {
            *field = read_value(&bytes[at..at + width]);
            at += width;
        }
        Ok(map)
    }
}
