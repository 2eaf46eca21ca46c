//! Device memory: allocations of exact size, far apart, at addresses that are never reused.

use std::ops::Range;

use super::POISON;
use crate::fault::{Fault, Result, fault};

const FIRST_ADDRESS: u64 = 0x1000_0000_0000;
/// The unmapped space between allocations, so that a stray access cannot hit a neighbour.
const GAP: u64 = 1 << 32;

struct Allocation {
    start: u64,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct GlobalMemory {
    /// In order of address.
    allocations: Vec<Allocation>,
    used: u64,
    writes: u64,
}

impl GlobalMemory {
    /// Returns an address with the 256-byte alignment that the driver promises, and no more.
    pub fn allocate(&mut self, bytes: usize) -> u64 {
        let start = FIRST_ADDRESS + self.used + 256;
        self.used += (bytes as u64).next_multiple_of(GAP) + GAP;
        self.allocations.push(Allocation { start, bytes: vec![POISON; bytes] });
        start
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        let index = self.allocations.binary_search_by_key(&address, |held| held.start);
        let index = index.map_err(|_| fault!(InvalidCall, "{address:#x} is not allocated"))?;
        self.allocations.remove(index);
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.allocations.len()
    }

    /// The start of the allocation that holds this address.
    pub fn start_of(&self, address: u64) -> Option<u64> {
        let after = self.allocations.partition_point(|held| held.start <= address);
        let held = &self.allocations[after.checked_sub(1)?];
        (address - held.start < held.bytes.len() as u64).then_some(held.start)
    }

    /// Counts writes, which tells a polling loop that may still end from one that cannot.
    pub fn writes(&self) -> u64 {
        self.writes
    }

    #[inline]
    pub fn bytes(&self, address: u64, length: usize) -> Result<&[u8]> {
        let (index, range) = self.find(address, length, "read")?;
        Ok(&self.allocations[index].bytes[range])
    }

    #[inline]
    pub fn bytes_mut(&mut self, address: u64, length: usize) -> Result<&mut [u8]> {
        let (index, range) = self.find(address, length, "write")?;
        self.writes += 1;
        Ok(&mut self.allocations[index].bytes[range])
    }

    #[inline]
    fn find(&self, address: u64, length: usize, verb: &str) -> Result<(usize, Range<usize>)> {
        let after = self.allocations.partition_point(|held| held.start <= address);
        if let Some(index) = after.checked_sub(1) {
            let held = &self.allocations[index];
            let offset = (address - held.start) as usize;
            if offset.saturating_add(length) <= held.bytes.len() {
                return Ok((index, offset..offset + length));
            }
        }
        Err(self.stray_access(address, length, verb))
    }

    #[cold]
    fn stray_access(&self, address: u64, length: usize, verb: &str) -> Fault {
        match self.allocations.iter().find(|held| held.start.abs_diff(address) < GAP / 2) {
            Some(held) => fault!(
                OutOfBounds,
                "global {verb} of {length} bytes at offset {} of an allocation of {} bytes",
                address.wrapping_sub(held.start) as i64,
                held.bytes.len()
            ),
            None => fault!(
                OutOfBounds,
                "global {verb} of {length} bytes at {address:#x}, which is near no allocation"
            ),
        }
    }
}
