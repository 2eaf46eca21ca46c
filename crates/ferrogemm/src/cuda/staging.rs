//! Page-locked host memory, through which copies pass so that the caller need not wait.
//!
//! The caller's own slice will not do: if it happens to be page-locked, the driver reads it later.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::driver::{Direction, Driver, RawEvent};
use super::queue::Queue;
use crate::{Error, Gpu, Result};

const SMALLEST_BLOCK: usize = 4096;
/// With this many blocks of one size in flight, the host waits for the oldest.
const MOST_IN_FLIGHT: usize = 64;

/// It lasts as long as its driver, since freeing it would wait for the device.
#[derive(Clone, Copy, Debug)]
struct Block {
    address: u64,
    bytes: usize,
    /// Follows its last copy.
    event: RawEvent,
}

/// The blocks that nobody holds, oldest first. Their last copies may still be running.
#[derive(Default)]
pub(super) struct StagingPool(Mutex<Vec<Block>>);

impl StagingPool {
    fn blocks(&self) -> MutexGuard<'_, Vec<Block>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// One of exactly this size that is idle, or else worth waiting for.
    fn reuse(&self, driver: &dyn Driver, bytes: usize) -> Result<Option<Block>> {
        let mut blocks = self.blocks();
        let mut sized = (0..blocks.len()).filter(|&index| blocks[index].bytes == bytes);
        for index in sized.clone() {
            // SAFETY: a block's event is never destroyed.
            if unsafe { driver.is_event_done(blocks[index].event)? } {
                return Ok(Some(blocks.remove(index)));
            }
        }
        let oldest = (sized.clone().count() >= MOST_IN_FLIGHT).then(|| sized.next()).flatten();
        Ok(oldest.map(|index| blocks.remove(index)))
    }
}

/// A block on loan.
#[derive(Debug)]
pub(super) struct Staged {
    gpu: Gpu,
    block: Block,
    /// Set while a copy is enqueued that the event does not follow, which spoils the block.
    is_lost: bool,
}

impl Staged {
    /// Idle, and with room for `bytes`.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        let rounded = bytes.max(SMALLEST_BLOCK).checked_next_power_of_two();
        let (driver, bytes) = (gpu.driver(), rounded.ok_or(Error::OutOfMemory { bytes })?);
        let block = match gpu.staging().reuse(driver, bytes)? {
            Some(block) => block,
            None => {
                let address = driver.allocate_page_locked(bytes)?;
                Block { address, bytes, event: driver.create_event(false)? }
            }
        };
        let staged = Self { gpu: gpu.clone(), block, is_lost: false };
        staged.synchronize()?;
        Ok(staged)
    }

    pub fn pointer(&self) -> *mut u8 {
        self.block.address as *mut u8
    }

    /// Enqueues a copy between the block and the device.
    ///
    /// # Safety
    /// The queue must be of the block's GPU, and both sides must have `bytes` bytes until it ends.
    pub unsafe fn copy(
        &mut self,
        queue: &Queue,
        direction: Direction,
        on_device: u64,
        bytes: usize,
    ) -> Result<()> {
        let (driver, Block { address, event, .. }) = (self.gpu.driver(), self.block);
        let is_read = direction == Direction::ToHost;
        let (from, to) = if is_read { (on_device, address) } else { (address, on_device) };
        self.is_lost = true;
        // SAFETY: passed on from the caller.
        unsafe {
            driver.copy_async(direction, from, to, bytes, queue.raw)?;
            driver.record_event(event, queue.raw)?;
        }
        self.is_lost = false;
        Ok(())
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: a block's event is never destroyed.
        unsafe { self.gpu.driver().is_event_done(self.block.event) }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: a block's event is never destroyed.
        unsafe { self.gpu.driver().synchronize_event(self.block.event) }
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !self.is_lost {
            self.gpu.staging().blocks().push(self.block);
        }
    }
}
