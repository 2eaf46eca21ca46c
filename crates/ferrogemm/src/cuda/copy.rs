//! Copies to, from and between buffers that exist.

use std::ops::{Bound, RangeBounds};
use std::{ptr, slice};

use super::buffer::host_zeros;
use super::driver::Direction;
use super::queue::Queue;
use super::staging::Staged;
use crate::tensor::origin::Owner;
use crate::{Buffer, Element, Error, Result, Stream};

/// Staging a longer write would cost more than waiting for it, and keep the memory locked.
const LONGEST_STAGED_WRITE: usize = 1 << 20;

/// Consecutive elements of a buffer.
#[derive(Clone, Copy)]
struct Span {
    address: u64,
    len: usize,
    bytes: usize,
}

impl Stream {
    /// Copies `values` into `buffer`, from the element `offset` on, after this stream's earlier
    /// work. The slice is free again at once. Up to 1 MiB, it does not wait for that work.
    pub fn write<T: Element>(
        &self,
        values: &[T],
        buffer: &mut Buffer<T>,
        offset: usize,
    ) -> Result<()> {
        let to = self.span_at("buffer", buffer, offset, values.len())?;
        let from = values.as_ptr().cast::<u8>();
        // SAFETY: elements have no padding, and each side has `bytes` bytes.
        self.submit_uncaptured("write from the host", buffer.allocation(), true, || unsafe {
            match self.queue() {
                None => ptr::copy_nonoverlapping(from, to.address as *mut u8, to.bytes),
                Some(queue) if to.bytes > LONGEST_STAGED_WRITE => {
                    let bytes = slice::from_raw_parts(from, to.bytes);
                    queue.gpu.driver().copy_to_device(to.address, bytes, queue.raw)?;
                }
                Some(queue) => {
                    let mut staged = Staged::new(&queue.gpu, to.bytes)?;
                    ptr::copy_nonoverlapping(from, staged.pointer(), to.bytes);
                    staged.copy(queue, Direction::ToDevice, to.address, to.bytes)?;
                }
            }
            Ok(())
        })
    }

    /// Waits for this stream's work, then fills `values` from `buffer`, from the element `offset` on.
    pub fn read<T: Element>(
        &self,
        buffer: &Buffer<T>,
        offset: usize,
        values: &mut [T],
    ) -> Result<()> {
        let from = self.span_at("buffer", buffer, offset, values.len())?;
        let to = values.as_mut_ptr().cast::<u8>();
        // SAFETY: every bit pattern is an element, and each side has `bytes` bytes.
        self.submit_uncaptured("read to the host", buffer.allocation(), false, || unsafe {
            let Some(queue) = self.queue() else {
                ptr::copy_nonoverlapping(from.address as *const u8, to, from.bytes);
                return Ok(());
            };
            let bytes = slice::from_raw_parts_mut(to, from.bytes);
            queue.gpu.driver().copy_to_host(bytes, from.address, queue.raw)
        })
    }

    /// Enqueues a copy of part of `buffer` to the host, and does not wait. Later work on this stream
    /// may overwrite the buffer.
    pub fn read_later<T: Element>(
        &self,
        buffer: &Buffer<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<PendingRead<T>> {
        let from = self.span("buffer", buffer, range)?;
        let Some(queue) = self.queue() else {
            let mut values = host_zeros(from.len)?;
            let offset = (from.address - buffer.allocation().address) as usize / size_of::<T>();
            self.read(buffer, offset, &mut values)?;
            return Ok(PendingRead(Arrival::Done(values)));
        };
        let mut staged = Staged::new(&queue.gpu, from.bytes)?;
        // SAFETY: each side has `bytes` bytes, and the buffer's free waits for this stream.
        self.submit_uncaptured("read to the host", buffer.allocation(), false, || unsafe {
            staged.copy(queue, Direction::ToHost, from.address, from.bytes)
        })?;
        Ok(PendingRead(Arrival::Staged(staged, from.len)))
    }

    /// Enqueues a copy of part of `from` into `to`, from its element `offset` on. A graph can hold it.
    pub fn copy<T: Element>(
        &self,
        from: &Buffer<T>,
        range: impl RangeBounds<usize>,
        to: &mut Buffer<T>,
        offset: usize,
    ) -> Result<()> {
        self.copy_between(from, range, to, offset)
    }

    /// As [`Stream::copy`], between two parts of one buffer that do not overlap, such as two pages
    /// of a cache.
    pub fn copy_within<T: Element>(
        &self,
        buffer: &mut Buffer<T>,
        range: impl RangeBounds<usize>,
        offset: usize,
    ) -> Result<()> {
        self.copy_between(buffer, range, buffer, offset)
    }

    /// `to` must be borrowed exclusively.
    fn copy_between<T: Element>(
        &self,
        from: &Buffer<T>,
        range: impl RangeBounds<usize>,
        to: &Buffer<T>,
        offset: usize,
    ) -> Result<()> {
        let Span { address: source, len, bytes } = self.span("from", from, range)?;
        let target = self.span_at("to", to, offset, len)?.address;
        if ptr::eq(from, to) && source.abs_diff(target) < bytes as u64 {
            return Err(Error::invalid("offset", "a place apart from the range", offset));
        }
        self.submit(|| {
            from.allocation().note_use(false);
            to.allocation().note_use(true);
            // SAFETY: the spans are apart, and both buffers are noted.
            Ok(move |queue: Option<&Queue>, _| unsafe {
                let Some(Queue { gpu, raw, .. }) = queue else {
                    ptr::copy_nonoverlapping(source as *const u8, target as *mut u8, bytes);
                    return Ok(());
                };
                gpu.driver().copy_async(Direction::OnDevice, source, target, bytes, *raw)
            })
        })
    }

    fn span<T: Element>(
        &self,
        name: &'static str,
        buffer: &Buffer<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<Span> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => buffer.len(),
        };
        if start > end || end > buffer.len() {
            let expected = format!("a range within {} elements", buffer.len());
            return Err(Error::invalid("range", expected, format!("{start}..{end}")));
        }
        self.span_at(name, buffer, start, end - start)
    }

    fn span_at<T: Element>(
        &self,
        name: &'static str,
        buffer: &Buffer<T>,
        offset: usize,
        len: usize,
    ) -> Result<Span> {
        if buffer.device() != self.device() {
            let expected = format!("memory on {}", self.device());
            return Err(Error::invalid(name, expected, format!("memory on {}", buffer.device())));
        }
        if offset.checked_add(len).is_none_or(|end| end > buffer.len()) {
            let expected = format!("room for {len} of the buffer's {} elements", buffer.len());
            return Err(Error::invalid("offset", expected, offset));
        }
        let address = buffer.allocation().address + (offset * size_of::<T>()) as u64;
        Ok(Span { address, len, bytes: len * size_of::<T>() })
    }
}

/// Elements on their way to the host, from [`Stream::read_later`].
#[derive(Debug)]
pub struct PendingRead<T: Element>(Arrival<T>);

#[derive(Debug)]
enum Arrival<T> {
    Done(Vec<T>),
    Staged(Staged, usize),
}

impl<T: Element> PendingRead<T> {
    /// Whether [`PendingRead::wait`] would return at once.
    pub fn is_done(&self) -> Result<bool> {
        match &self.0 {
            Arrival::Done(_) => Ok(true),
            Arrival::Staged(staged, _) => staged.is_done(),
        }
    }

    /// Waits for the copy, but not for work that was enqueued after it.
    pub fn wait(&self) -> Result<&[T]> {
        match &self.0 {
            Arrival::Done(values) => Ok(values),
            Arrival::Staged(staged, len) => {
                staged.synchronize()?;
                // SAFETY: the block is aligned, and the copy of `len` elements into it has ended.
                Ok(unsafe { slice::from_raw_parts(staged.pointer().cast(), *len) })
            }
        }
    }
}
