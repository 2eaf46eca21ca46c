//! The mbarrier object. It lives in its eight bytes, so that overwriting it is noticed.

use crate::fault::{Result, ensure};
use crate::memory::{SharedMemory, check_alignment, read_value, write_value};

const MAX_COUNT: i64 = (1 << 20) - 1;
/// The top two bits of a valid object, which neither zeros nor poison have.
const TAG: u64 = 0b01;

#[derive(Clone, Copy)]
pub struct Mbarrier {
    /// The parity of the phase in progress.
    pub parity: bool,
    pub expected: i64,
    pub pending: i64,
    pub pending_bytes: i64,
}

impl Mbarrier {
    pub fn new(count: i64) -> Result<Self> {
        ensure!((1..=MAX_COUNT).contains(&count), Undefined, "an mbarrier for {count} arrivals");
        Ok(Self { parity: false, expected: count, pending: count, pending_bytes: 0 })
    }

    pub fn load(shared: &SharedMemory, offset: usize) -> Result<Self> {
        check_alignment("an mbarrier", offset as u64, 8)?;
        let bits = read_value(shared.bytes(offset, 8)?);
        ensure!(bits >> 62 == TAG, Undefined, "shared {offset:#x} holds no initialised mbarrier");
        Ok(Self {
            expected: bits as i64 & MAX_COUNT,
            pending: (bits >> 20) as i64 & MAX_COUNT,
            pending_bytes: ((bits >> 40) & 0x1f_ffff) as i64 - MAX_COUNT,
            parity: (bits >> 61) & 1 == 1,
        })
    }

    pub fn store(self, shared: &mut SharedMemory, offset: usize) -> Result<()> {
        check_alignment("an mbarrier", offset as u64, 8)?;
        let counts = self.expected | self.pending << 20 | (self.pending_bytes + MAX_COUNT) << 40;
        let bits = counts as u64 | u64::from(self.parity) << 61 | TAG << 62;
        write_value(shared.bytes_mut(offset, 8)?, bits);
        Ok(())
    }

    /// Takes `arrivals` off the pending count and adds `bytes` to the transaction count.
    pub fn update(&mut self, arrivals: i64, bytes: i64) -> Result<()> {
        ensure!(
            arrivals <= self.pending,
            Undefined,
            "more arrivals in one phase than the {} that the mbarrier expects",
            self.expected
        );
        self.pending -= arrivals;
        self.pending_bytes += bytes;
        ensure!(
            self.pending_bytes.abs() <= MAX_COUNT,
            Undefined,
            "an mbarrier's transaction count overflows at {} bytes",
            self.pending_bytes
        );
        if self.pending == 0 && self.pending_bytes == 0 {
            self.parity = !self.parity;
            self.pending = self.expected;
        }
        Ok(())
    }
}
