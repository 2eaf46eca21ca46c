//! Temporary device memory that lives for one call's kernels.

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::driver::RawStream;
use super::queue::Queue;
use crate::{Device, Error, Result};

/// A stream-ordered allocator, such as a framework's, for [`Stream::with_allocator`](crate::Stream::with_allocator).
///
/// A call releases its memory as soon as its kernels are enqueued. A [`Graph`](crate::Graph) takes its
/// memory while it is captured, for the stream that replays it. That stream's graphs share it until
/// the last is dropped.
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
#[derive(Debug)]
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
        let address = match (&queue.graph_scratch, queue.allocator) {
            (Some(scratch), _) => scratch.lend(bytes)?,
            (None, Some(allocator)) => allocator.allocate(bytes, queue.gpu.device(), queue.raw)?,
            // SAFETY: a queue's stream is live.
            (None, None) => unsafe { queue.gpu.driver().allocate_async(bytes, queue.raw)? },
        };
        Ok(Self { queue, address })
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if let Some(scratch) = &self.queue.graph_scratch {
            return scratch.take_back(self.address);
        }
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

/// The scratch memory of graphs, whose calls take turns with it. The driver's memory nodes would
/// stand between kernels, and so keep them from starting early.
#[derive(Debug)]
pub(super) struct GraphScratch {
    /// The one that replays.
    pub queue: Queue,
    blocks: Mutex<Vec<GraphBlock>>,
}

#[derive(Debug)]
struct GraphBlock {
    memory: Scratch<'static>,
    bytes: usize,
    is_lent: bool,
}

impl GraphScratch {
    pub fn new(queue: Queue) -> Self {
        Self { queue, blocks: Mutex::default() }
    }

    fn blocks(&self) -> MutexGuard<'_, Vec<GraphBlock>> {
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lend(&self, bytes: usize) -> Result<u64> {
        let mut blocks = self.blocks();
        let fitting = blocks.iter_mut().filter(|block| !block.is_lent && block.bytes >= bytes);
        if let Some(block) = fitting.min_by_key(|block| block.bytes) {
            block.is_lent = true;
            return Ok(block.memory.address);
        }
        let memory = Scratch::on(Cow::Owned(self.queue.clone()), bytes)?;
        let address = memory.address;
        blocks.push(GraphBlock { memory, bytes, is_lent: true });
        Ok(address)
    }

    fn take_back(&self, address: u64) {
        if let Some(block) = self.blocks().iter_mut().find(|block| block.memory.address == address)
        {
            block.is_lent = false;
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
