//! Owned memory on any device.

use std::{fmt, slice};

use crate::{Device, Element, Error, Gpu, Result, Stream, Tensor, TensorMut};

/// Elements on the device of the [`Stream`] that made them, which may be the CPU.
///
/// Any stream of that device may use a buffer. Streams are not ordered among themselves, so
/// synchronise the one that wrote it first. Dropping a GPU buffer waits for the device.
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
pub struct Buffer<T: Element>(Storage<T>);

enum Storage<T> {
    Host(Vec<T>),
    Device { memory: Allocation, len: usize },
}

struct Allocation {
    gpu: Gpu,
    address: u64,
}

impl Allocation {
    fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        Ok(Self { address: gpu.driver().allocate(bytes.max(1))?, gpu: gpu.clone() })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `allocate`, and no view of it is left.
        if let Err(error) = unsafe { self.gpu.driver().free(self.address) } {
            log::warn!("could not free a buffer: {error}");
        }
    }
}

impl<T: Element> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        match &self.0 {
            Storage::Host(values) => values.len(),
            Storage::Device { len, .. } => *len,
        }
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the memory lives.
    pub fn device(&self) -> Device {
        match &self.0 {
            Storage::Host(_) => Device::Cpu,
            Storage::Device { memory, .. } => memory.gpu.device(),
        }
    }

    /// A row-major view. `shape` must cover exactly the buffer's elements.
    pub fn tensor(&self, shape: &[usize]) -> Result<Tensor<'_>> {
        match &self.0 {
            Storage::Host(values) => Tensor::from_slice(values, shape),
            // SAFETY: the memory is initialised, and freeing it waits for the device.
            Storage::Device { memory, len } => unsafe {
                Tensor::whole(memory.address, *len, T::DTYPE, self.device(), shape)
            },
        }
    }

    /// A writable row-major view. `shape` must cover exactly the buffer's elements.
    pub fn tensor_mut(&mut self, shape: &[usize]) -> Result<TensorMut<'_>> {
        match self {
            Self(Storage::Host(values)) => TensorMut::from_slice(values, shape),
            // SAFETY: the buffer is borrowed exclusively.
            buffer => Ok(unsafe { TensorMut::assume_writable(buffer.tensor(shape)?) }),
        }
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
        let Some(queue) = self.queue() else {
            return Ok(Buffer(Storage::Host(host_copy(values)?)));
        };
        let memory = Allocation::new(&queue.gpu, size_of_val(values))?;
        // SAFETY: elements have no padding, and the allocation has room for them.
        unsafe {
            let bytes = slice::from_raw_parts(values.as_ptr().cast(), size_of_val(values));
            queue.gpu.driver().copy_to_device(memory.address, bytes, queue.raw)?;
        }
        Ok(Buffer(Storage::Device { memory, len: values.len() }))
    }

    /// Makes a buffer of `len` zeros on this stream's device, and waits until it is filled.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let Some(queue) = self.queue() else {
            return Ok(Buffer(Storage::Host(host_zeros(len)?)));
        };
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
        let bytes = bytes.ok_or_else(|| out_of_memory::<T>(len))?;
        let memory = Allocation::new(&queue.gpu, bytes)?;
        // SAFETY: the allocation has that many bytes.
        unsafe { queue.gpu.driver().fill_with_zeros(memory.address, bytes, queue.raw)? };
        Ok(Buffer(Storage::Device { memory, len }))
    }

    /// Waits for this stream's work, then copies a buffer of its device to the host.
    pub fn download<T: Element>(&self, buffer: &Buffer<T>) -> Result<Vec<T>> {
        match (&buffer.0, self.queue()) {
            (Storage::Host(values), None) => host_copy(values),
            (Storage::Device { memory, len }, Some(queue)) if buffer.device() == self.device() => {
                let mut values = host_zeros::<T>(*len)?;
                // SAFETY: every bit pattern is an element, and the buffer holds `len` of them.
                unsafe {
                    let size = size_of_val(&*values);
                    let bytes = slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size);
                    memory.gpu.driver().copy_to_host(bytes, memory.address, queue.raw)?;
                }
                Ok(values)
            }
            _ => Err(Error::invalid(
                "buffer",
                format!("memory on {}", self.device()),
                format!("memory on {}", buffer.device()),
            )),
        }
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

fn host_zeros<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut values = host_room(len)?;
    values.resize(len, T::default());
    Ok(values)
}

fn host_copy<T: Element>(source: &[T]) -> Result<Vec<T>> {
    let mut values = host_room(source.len())?;
    values.extend_from_slice(source);
    Ok(values)
}
