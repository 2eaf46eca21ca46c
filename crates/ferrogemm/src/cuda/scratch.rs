//! Temporary device memory that lives for one call's kernels.

use std::borrow::Cow;
use std::fmt::Debug;

use super::driver::RawStream;
use super::queue::Queue;
use crate::{Device, Error, Result};

/// A stream-ordered allocator, such as torch's.
///
/// # Safety
/// An allocation must be device memory aligned to 256 bytes, which nothing else uses until the
/// work enqueued on its stream before the release has finished.
pub unsafe trait ScratchAllocator: Debug + Send + Sync {
    /// Returns the address of `bytes` bytes.
    fn allocate(&self, bytes: usize, device: Device, stream: RawStream) -> Result<u64>;

    /// Gives an allocation back, on any thread.
    fn release(&self, address: u64);
}

/// Uninitialised memory for the kernels that are enqueued while this value lives.
pub(crate) struct Scratch<'q> {
    queue: Cow<'q, Queue>,
    address: u64,
}

impl<'q> Scratch<'q> {
    /// `bytes` may have saturated.
    pub fn new(queue: &'q Queue, bytes: usize) -> Result<Self> {
        Self::on(Cow::Borrowed(queue), bytes)
    }

    /// With a queue of its own, it can outlive the call.
    pub fn on(queue: Cow<'q, Queue>, bytes: usize) -> Result<Self> {
        if bytes > isize::MAX as usize {
            return Err(Error::OutOfMemory { bytes });
        }
        let bytes = bytes.max(1);
        let address = match queue.allocator {
            Some(allocator) => allocator.allocate(bytes, queue.gpu.device(), queue.raw)?,
            // SAFETY: a queue's stream is live.
            None => unsafe { queue.gpu.driver().allocate_async(bytes, queue.raw)? },
        };
        Ok(Self { queue, address })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if let Some(allocator) = self.queue.allocator {
            return allocator.release(self.address);
        }
        // SAFETY: the address came from `allocate_async`, and its users are already enqueued.
        let freed = unsafe { self.queue.gpu.driver().free_async(self.address, self.queue.raw) };
        if let Err(error) = freed {
            log::warn!("could not free scratch memory: {error}");
        }
    }
}

/// The scratch memory of one call, which is released together. It takes nothing from the heap.
pub(crate) struct Scratches<'q, const MOST: usize> {
    queue: &'q Queue,
    held: [Option<Scratch<'q>>; MOST],
}

impl<'q, const MOST: usize> Scratches<'q, MOST> {
    pub fn new(queue: &'q Queue) -> Self {
        Self { queue, held: [const { None }; MOST] }
    }

    /// The address of `bytes` more bytes.
    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let slot = self.held.iter_mut().find(|slot| slot.is_none());
        let slot = slot.expect("each caller counts its allocations");
        Ok(slot.insert(Scratch::new(self.queue, bytes)?).address())
    }
}
