//! A row-major tensor that owns its memory, with a type that is chosen at run time.

use crate::cpu::factor::int4_codes;
use crate::cuda::buffer::host_room;
use crate::format::{INT4_LARGEST, INT4_MIDDLE};
use crate::tensor::Layout;
use crate::{
    Buffer, DType, Device, E2M1x2, E4M3, E5M2, E8M0, Result, Stream, Tensor, TensorMut, bf16, f16,
};

/// On a device that only records kernels, it has an address but no memory.
#[derive(Debug)]
pub struct Array {
    view: Tensor<'static>,
    /// In words, so that it is aligned for every type.
    memory: Option<Buffer<i64>>,
}

impl Array {
    /// Copies the elements' bytes to the stream's device.
    pub fn upload(stream: &Stream, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let word = |bytes: &[u8]| {
            i64::from_le_bytes(std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0)))
        };
        let mut words = host_room(bytes.len().div_ceil(size_of::<i64>()))?;
        words.extend(bytes.chunks(size_of::<i64>()).map(word));
        let mut memory = stream.upload(&words)?;
        let address = memory.tensor_mut(&[words.len()])?.as_tensor().address();
        let len = bytes.len() / dtype.size();
        // SAFETY: the buffer holds those elements, and views borrow the array that owns it.
        let view = unsafe { Tensor::whole(address, len, dtype, stream.device(), shape)? };
        Ok(Self { view, memory: Some(memory) })
    }

    /// # Safety
    /// Its views must go only to a device that records.
    pub(super) unsafe fn imaginary(
        address: u64,
        dtype: DType,
        device: Device,
        shape: &[usize],
    ) -> Result<Self> {
        let layout = Layout::row_major(shape)?;
        // SAFETY: passed on from the caller.
        let view =
            unsafe { Tensor::from_raw_parts(address, dtype, device, shape, layout.strides())? };
        Ok(Self { view, memory: None })
    }

    /// All of it, to read.
    pub fn view(&self) -> Tensor<'_> {
        self.view
    }

    /// All of it, to write.
    pub fn view_mut(&mut self) -> TensorMut<'_> {
        // SAFETY: the array is borrowed exclusively.
        unsafe { TensorMut::assume_writable(self.view) }
    }

    /// Waits for the stream, then reads every number.
    pub fn download(&self, stream: &Stream) -> Result<Vec<f32>> {
        let Some(memory) = &self.memory else { return Ok(Vec::new()) };
        let bytes: Vec<_> =
            stream.download(memory)?.into_iter().flat_map(i64::to_le_bytes).collect();
        let len = self.view.shape().iter().product::<usize>() * self.view.dtype().size();
        Ok(decode(self.view.dtype(), &bytes[..len]))
    }
}

/// The bytes of the elements that are nearest to these numbers. E8M0 rounds down, and INT4 has
/// its usual zero point.
pub fn encode(dtype: DType, numbers: &[f32]) -> Vec<u8> {
    fn each<const SIZE: usize>(numbers: &[f32], bytes: impl Fn(f32) -> [u8; SIZE]) -> Vec<u8> {
        numbers.iter().flat_map(|&number| bytes(number)).collect()
    }
    match dtype {
        DType::E4M3 => each(numbers, |number| [E4M3::from_f32(number).to_bits()]),
        DType::E5M2 => each(numbers, |number| [E5M2::from_f32(number).to_bits()]),
        DType::E8M0 => each(numbers, |number| [(number.to_bits() >> 23) as u8]),
        DType::BF16 => each(numbers, |number| bf16::from_f32(number).to_le_bytes()),
        DType::F16 => each(numbers, |number| f16::from_f32(number).to_le_bytes()),
        DType::F32 => each(numbers, f32::to_le_bytes),
        DType::U8 => each(numbers, |number| [number as u8]),
        DType::I32 => each(numbers, |number| (number as i32).to_le_bytes()),
        DType::I64 => each(numbers, |number| (number as i64).to_le_bytes()),
        DType::E2M1x2 => {
            numbers.as_chunks().0.iter().map(|&pair| E2M1x2::from_f32(pair).to_bits()).collect()
        }
        DType::I4x2 => {
            let code =
                |number: f32| ((number.round() + f32::from(INT4_MIDDLE)) as u8).min(INT4_LARGEST);
            numbers.as_chunks().0.iter().map(|&[low, high]| code(low) | code(high) << 4).collect()
        }
    }
}

/// The numbers that these bytes hold.
pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    fn each<const SIZE: usize>(bytes: &[u8], number: impl Fn([u8; SIZE]) -> f32) -> Vec<f32> {
        bytes.as_chunks().0.iter().map(|&bytes| number(bytes)).collect()
    }
    match dtype {
        DType::E4M3 => each(bytes, |[byte]| E4M3::from_bits(byte).to_f32()),
        DType::E5M2 => each(bytes, |[byte]| E5M2::from_bits(byte).to_f32()),
        DType::E8M0 => each(bytes, |[byte]| E8M0::from_bits(byte).to_f32()),
        DType::BF16 => each(bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
        DType::F16 => each(bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
        DType::F32 => each(bytes, f32::from_le_bytes),
        DType::U8 => each(bytes, |[byte]| byte.into()),
        DType::I32 => each(bytes, |bytes| i32::from_le_bytes(bytes) as f32),
        DType::I64 => each(bytes, |bytes| i64::from_le_bytes(bytes) as f32),
        DType::E2M1x2 => bytes.iter().flat_map(|&byte| E2M1x2::from_bits(byte).to_f32()).collect(),
        DType::I4x2 => {
            let codes = bytes.iter().copied().flat_map(int4_codes);
            codes.map(|code| code - f32::from(INT4_MIDDLE)).collect()
        }
    }
}
