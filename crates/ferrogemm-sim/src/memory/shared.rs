//! One block's shared memory.

use std::fmt;
use std::ops::Range;

use super::{Chunk, POISON};
use crate::fault::{Result, ensure};

/// The system reserves the first kilobyte, so a null pointer is out of bounds.
pub const SHARED_START: usize = 1024;

/// An address in a cluster's shared memory. As on the hardware, its top byte is the block's rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedAddress(pub u32);

impl SharedAddress {
    pub fn new(rank: usize, offset: usize) -> Self {
        Self((rank << 24 | offset) as u32)
    }

    pub fn rank(self) -> usize {
        (self.0 >> 24) as usize
    }

    pub fn offset(self) -> usize {
        (self.0 & 0xff_ffff) as usize
    }

    pub fn in_block(self, rank: usize) -> Self {
        Self::new(rank, self.offset())
    }
}

impl fmt::Display for SharedAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "shared {:#x} of rank {}", self.offset(), self.rank())
    }
}

/// Where a swizzle over rows of `span` bytes puts `offset`. A span of 16 moves nothing.
#[inline]
pub fn swizzle(offset: usize, span: usize) -> usize {
    offset ^ ((offset >> 3) & (span - 16))
}

pub struct SharedMemory {
    bytes: Vec<u8>,
}

impl SharedMemory {
    pub fn new(end: usize) -> Self {
        Self { bytes: vec![POISON; end] }
    }

    #[inline]
    fn range(&self, offset: usize, length: usize) -> Result<Range<usize>> {
        ensure!(
            offset >= SHARED_START && offset + length <= self.bytes.len(),
            OutOfBounds,
            "shared access of {length} bytes at {offset:#x}; the block owns {SHARED_START:#x}..{:#x}",
            self.bytes.len()
        );
        Ok(offset..offset + length)
    }

    #[inline]
    pub fn bytes(&self, offset: usize, length: usize) -> Result<&[u8]> {
        Ok(&self.bytes[self.range(offset, length)?])
    }

    #[inline]
    pub fn bytes_mut(&mut self, offset: usize, length: usize) -> Result<&mut [u8]> {
        let range = self.range(offset, length)?;
        Ok(&mut self.bytes[range])
    }

    pub fn poison(&mut self, offset: usize, length: usize) -> Result<()> {
        self.bytes_mut(offset, length)?.fill(POISON);
        Ok(())
    }

    pub fn write_chunk(&mut self, offset: usize, chunk: &Chunk) -> Result<()> {
        self.bytes_mut(offset, 16)?.copy_from_slice(chunk);
        Ok(())
    }

    pub fn chunks(&self, offsets: &[usize]) -> Result<Vec<Chunk>> {
        let mut chunks = vec![[0; 16]; offsets.len()];
        for (chunk, &offset) in chunks.iter_mut().zip(offsets) {
            chunk.copy_from_slice(self.bytes(offset, 16)?);
        }
        Ok(chunks)
    }
}
