//! Streams and memory that the cudarc crate owns.

use std::sync::Arc;

use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop, ValidAsZeroBits,
};

use super::queue::Queue;
use crate::{Device, E4M3, Element, Error, Gpu, Result, Stream, Tensor, TensorMut};

// SAFETY: the type is one byte, with no pointers in it.
unsafe impl DeviceRepr for E4M3 {}
// SAFETY: a byte of zero is the number zero.
unsafe impl ValidAsZeroBits for E4M3 {}

impl Stream {
    /// Enqueues on a cudarc stream of a primary context, and keeps that stream alive.
    pub fn from_cudarc(stream: &Arc<CudaStream>) -> Result<Self> {
        let gpu = Gpu::open(ordinal("stream", stream)?)?;
        Ok(Self::on(Queue::of_cudarc(gpu, stream)))
    }
}

impl<'a> Tensor<'a> {
    /// Views a cudarc slice as a row-major tensor, for work on `stream`. As with cudarc's own
    /// `device_ptr`, dropping the guard tells cudarc that this work has been enqueued.
    ///
    /// # Safety
    /// The view must be used only on `stream`, and before the guard is dropped. cudarc frees memory
    /// in stream order, and knows of no other use.
    pub unsafe fn from_cudarc<T: Element>(
        data: &'a impl DevicePtr<T>,
        shape: &[usize],
        stream: &'a CudaStream,
    ) -> Result<(Self, SyncOnDrop<'a>)> {
        let device = Device::Cuda(ordinal("data", data.stream())?);
        let (address, guard) = data.device_ptr(stream);
        // SAFETY: the slice is borrowed for 'a, and the guard orders its release after our work.
        Ok((unsafe { Tensor::whole(address, data.len(), T::DTYPE, device, shape)? }, guard))
    }
}

impl<'a> TensorMut<'a> {
    /// The writable form of [`Tensor::from_cudarc`].
    ///
    /// # Safety
    /// As for [`Tensor::from_cudarc`].
    pub unsafe fn from_cudarc<T: Element>(
        data: &'a mut impl DevicePtrMut<T>,
        shape: &[usize],
        stream: &'a CudaStream,
    ) -> Result<(Self, SyncOnDrop<'a>)> {
        let (device, len) = (Device::Cuda(ordinal("data", data.stream())?), data.len());
        let (address, guard) = data.device_ptr_mut(stream);
        // SAFETY: as for `Tensor::from_cudarc`, with an exclusive borrow.
        let view =
            unsafe { Self::assume_writable(Tensor::whole(address, len, T::DTYPE, device, shape)?) };
        Ok((view, guard))
    }
}

fn ordinal(argument: &'static str, stream: &CudaStream) -> Result<u32> {
    match stream.context() {
        context if context.is_primary() => Ok(context.ordinal() as u32),
        _ => Err(Error::invalid(argument, "a device's primary context", "another context")),
    }
}
