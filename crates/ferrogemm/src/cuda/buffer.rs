//! Owned memory on any device.

use std::marker::PhantomData;
use std::sync::Arc;
use std::{fmt, slice};

use super::allocation::Allocation;
use crate::{Device, Element, Error, Result, Stream, Tensor, TensorMut};

/// Elements on the device of the [`Stream`] that made them, which may be the CPU.
///
/// Any stream of that device may use a buffer. Streams are not ordered among themselves, so
/// make one [wait](Stream::wait) for the one that wrote it.
///
/// Dropping a GPU buffer frees it after the work of the streams that used it, without waiting for
/// them. That takes memory pools, and at most eight streams, all from
/// [`Gpu::new_stream`](crate::Gpu::new_stream). Otherwise it waits for the whole device.
///
/// ```
/// use ferrogemm::Stream;
///
/// let stream = Stream::cpu();
/// let buffer = stream.upload(&[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// assert_eq!(buffer.tensor(&[2, 3])?.strides(), [3, 1]);
/// assert_eq!(stream.download(&buffer)?[4], 5.0);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
pub struct Buffer<T: Element> {
    allocation: Arc<Allocation>,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    fn new(allocation: Allocation, len: usize) -> Self {
        Self { allocation: Arc::new(allocation), len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the memory lives.
    pub fn device(&self) -> Device {
        self.allocation.device()
    }

    /// A row-major view. `shape` must cover exactly the buffer's elements.
    pub fn tensor(&self, shape: &[usize]) -> Result<Tensor<'_>> {
        let Self { allocation, len, .. } = self;
        // SAFETY: the memory is initialised, and freeing it waits for the work on its views.
        let view =
            unsafe { Tensor::whole(allocation.address, *len, T::DTYPE, self.device(), shape) };
        Ok(view?.owned_by(allocation))
    }

    /// A writable row-major view. `shape` must cover exactly the buffer's elements.
    pub fn tensor_mut(&mut self, shape: &[usize]) -> Result<TensorMut<'_>> {
        // SAFETY: the buffer is borrowed exclusively.
        Ok(unsafe { TensorMut::assume_writable(self.tensor(shape)?) })
    }

    pub(super) fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Buffer({} x {} on {})", self.len(), T::DTYPE, self.device())
    }
}

impl Stream {
    /// Copies `values` into a new buffer on this stream's device, and waits for the copy.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer<T>> {
        self.refuse_capture("make a buffer")?;
        let Some(queue) = self.queue() else {
            return Ok(Buffer::new(Allocation::on_host(host_copy(values)?), values.len()));
        };
        let memory = Allocation::on_device(queue, size_of_val(values))?;
        // SAFETY: elements have no padding, and the allocation has room for them.
        unsafe {
            let bytes = slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values));
            queue.gpu.driver().copy_to_device(memory.address, bytes, queue.raw)?;
        }
        Ok(Buffer::new(memory, values.len()))
    }

    /// Makes a buffer of `len` zeros on this stream's device, and waits until it is filled.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.refuse_capture("make a buffer")?;
        let Some(queue) = self.queue() else {
            return Ok(Buffer::new(Allocation::on_host(host_zeros::<T>(len)?), len));
        };
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
        let bytes = bytes.ok_or_else(|| out_of_memory::<T>(len))?;
        let memory = Allocation::on_device(queue, bytes)?;
        // SAFETY: the allocation has that many bytes.
        unsafe { queue.gpu.driver().fill_with_zeros(memory.address, bytes, queue.raw)? };
        Ok(Buffer::new(memory, len))
    }

    /// Waits for this stream's work, then copies a buffer of its device to the host.
    pub fn download<T: Element>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        let mut values = host_zeros(buffer.len())?;
        self.read(buffer, 0, &mut values)?;
        Ok(values)
    }
}

fn out_of_memory<T>(len: usize) -> Error {
    Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) }
}

pub(crate) fn host_room<T>(len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| out_of_memory::<T>(len))?;
    Ok(values)
}

pub(super) fn host_zeros<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut values = host_room(len)?;
    values.resize(len, T::default());
    Ok(values)
}

fn host_copy<T: Element>(source: &[T]) -> Result<Vec<T>> {
    let mut values = host_room(source.len())?;
    values.extend_from_slice(source);
    Ok(values)
}
