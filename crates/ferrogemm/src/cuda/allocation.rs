//! The memory behind a buffer, and when it may be freed.

use std::panic::RefUnwindSafe;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Arc, OnceLock};
use std::{fmt, ptr};

use super::event::DeviceEvent;
use super::queue::{OwnedStream, Queue};
use crate::{Device, Element, Gpu, Result};

/// The streams that one allocation keeps track of, and so keeps alive.
const MOST_STREAMS: usize = 8;

/// One call's hold on host memory. Its value is what it adds to the memory's count.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(super) enum Claim {
    Read = 1,
    /// Through an exclusive borrow. If several calls have that at once, they all only read views
    /// from [`TensorMut::as_tensor`](crate::TensorMut::as_tensor).
    BorrowedWrite = -1,
    ReplayedWrite = i32::MIN,
}

/// Shared by a buffer and the graphs that use it.
pub(super) struct Allocation {
    pub address: u64,
    place: Place,
}

enum Place {
    Host {
        /// Only `address` leads to the elements.
        _values: Box<dyn Send + Sync>,
        /// The sum of the [`Claim`]s, which are all of one kind.
        claims: AtomicI32,
    },
    Device {
        gpu: Gpu,
        /// Those that may have work on the memory.
        streams: [OnceLock<Arc<OwnedStream>>; MOST_STREAMS],
        /// Whether others may too, or the memory is from no pool.
        waits_for_device: AtomicBool,
    },
}

// No update has more than one step, so a panic cannot leave one half done.
impl RefUnwindSafe for Allocation {}

impl Allocation {
    pub fn on_host<T: Element>(mut values: Vec<T>) -> Self {
        let address = values.as_mut_ptr() as u64;
        Self { address, place: Place::Host { _values: Box::new(values), claims: 0.into() } }
    }

    /// Uninitialised. Other streams may use it once `queue` has been waited for.
    pub fn on_device(queue: &Queue, bytes: usize) -> Result<Self> {
        let (gpu, bytes) = (queue.gpu.clone(), bytes.max(1));
        let is_pooled = queue.own().is_some() && gpu.driver().has_memory_pools();
        let address = match is_pooled {
            // SAFETY: a queue's stream is live.
            true => unsafe { gpu.driver().allocate_lasting(bytes, queue.raw)? },
            false => gpu.driver().allocate(bytes)?,
        };
        let (streams, waits_for_device) = (Default::default(), (!is_pooled).into());
        let allocation = Self { address, place: Place::Device { gpu, streams, waits_for_device } };
        allocation.add_user(Some(queue));
        Ok(allocation)
    }

    pub fn device(&self) -> Device {
        match &self.place {
            Place::Host { .. } => Device::Cpu,
            Place::Device { gpu, .. } => gpu.device(),
        }
    }

    /// Makes the free wait for this queue's work, or without one for any queue's.
    pub fn add_user(&self, queue: Option<&Queue>) {
        let Place::Device { gpu, streams, waits_for_device } = &self.place else { return };
        let is_listed = |stream: &Arc<OwnedStream>| {
            streams.iter().any(|slot| ptr::eq(&**slot.get_or_init(|| stream.clone()), &**stream))
        };
        if !queue.filter(|queue| queue.gpu.is(gpu)).and_then(Queue::own).is_some_and(is_listed) {
            waits_for_device.store(true, Ordering::Relaxed);
        }
    }

    /// Reserves host memory for one call. Borrows do that for operations, but a replay has none.
    pub fn try_claim(&self, claim: Claim) -> bool {
        let Place::Host { claims, .. } = &self.place else { return true };
        let add = |held: i32| {
            let is_free = match claim {
                Claim::Read => held >= 0,
                Claim::BorrowedWrite => held <= 0 && held != Claim::ReplayedWrite as i32,
                Claim::ReplayedWrite => held == 0,
            };
            is_free.then(|| held + claim as i32)
        };
        claims.fetch_update(Ordering::Acquire, Ordering::Relaxed, add).is_ok()
    }

    pub fn end_claim(&self, claim: Claim) {
        if let Place::Host { claims, .. } = &self.place {
            claims.fetch_sub(claim as i32, Ordering::Release);
        }
    }

    /// # Safety
    /// The memory must not be used again.
    unsafe fn free(&self) -> Result<()> {
        let Place::Device { gpu, streams, waits_for_device } = &self.place else { return Ok(()) };
        let (driver, mut users) = (gpu.driver(), streams.iter().filter_map(OnceLock::get));
        // SAFETY: the streams are live, and each free comes after all work on the memory.
        unsafe {
            if waits_for_device.load(Ordering::Relaxed) {
                return driver.free(self.address);
            }
            if let (Some(only), None) = (streams[0].get(), streams[1].get()) {
                return driver.free_async(self.address, only.raw);
            }
            // Only a stream of its own can wait for all users without holding one of them up.
            let last = OwnedStream::new(gpu.clone())?;
            users.try_for_each(|user| {
                let event = DeviceEvent::new(gpu, false)?;
                driver.record_event(event.raw, user.raw)?;
                driver.wait_for_event(last.raw, event.raw)
            })?;
            driver.free_async(self.address, last.raw)
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: no buffer or graph is left that could enqueue more work.
        if let Err(error) = unsafe { self.free() } {
            log::warn!("could not free a buffer: {error}");
        }
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:#x} on {}", self.address, self.device())
    }
}
