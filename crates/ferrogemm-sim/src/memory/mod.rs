//! Global and shared memory, with their bounds and their poison.

mod global;
mod shared;

pub use global::GlobalMemory;
pub use shared::{SHARED_START, SharedAddress, SharedMemory, swizzle};

use crate::fault::{Result, ensure};

/// Fills whatever holds no defined value. It is a NaN in every float format, so it spoils any
/// result that depends on it, while a kernel stays free to compute on dead rows and drop them.
pub const POISON: u8 = 0xff;

/// The unit in which the asynchronous units address shared memory.
pub type Chunk = [u8; 16];

/// Poisons the chunks of `early` that differ in `late`: a read that spans both moments may have
/// seen either.
pub fn spoil_changes(early: &mut [Chunk], late: &[Chunk]) {
    for (early, late) in early.iter_mut().zip(late) {
        if early != late {
            *early = [POISON; 16];
        }
    }
}

#[inline]
pub fn check_alignment(what: &str, address: u64, alignment: usize) -> Result<()> {
    ensure!(
        address & (alignment as u64 - 1) == 0,
        Misaligned,
        "{what} at {address:#x} needs {alignment}-byte alignment"
    );
    Ok(())
}

/// The little-endian value of 1, 2, 4 or 8 bytes.
#[inline]
pub fn read_value(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
    }
}

#[inline]
pub fn write_value(bytes: &mut [u8], value: u64) {
    for (byte, new) in bytes.iter_mut().zip(value.to_le_bytes()) {
        *byte = new;
    }
}
