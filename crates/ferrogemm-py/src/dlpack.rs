//! DLPack's description of a tensor.

use std::ffi::c_void;
use std::ptr::NonNull;

use ferrogemm::{DType, Device};

const DEVICE_CPU: i32 = 1;
pub const DEVICE_CUDA: i32 = 2;
const DEVICE_PINNED_HOST: i32 = 3;
const DEVICE_CUDA_MANAGED: i32 = 13;

const FLAG_READ_ONLY: u64 = 1;
const FLAG_IS_COPIED: u64 = 2;

const TYPE_INT: u8 = 0;
const TYPE_UINT: u8 = 1;
const TYPE_FLOAT: u8 = 2;
const TYPE_BFLOAT: u8 = 4;
const TYPE_E4M3_FN: u8 = 10;
const TYPE_E5M2: u8 = 12;
const TYPE_E8M0_FNU: u8 = 14;
const TYPE_E2M1_FN: u8 = 17;

/// `DLTensor`.
#[repr(C)]
pub struct Description {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`. The older `DLManagedTensor` starts with its description.
#[repr(C)]
pub struct VersionedTensor {
    major_version: u32,
    minor_version: u32,
    manager_and_deleter: [usize; 2],
    flags: u64,
    description: Description,
}

const _: () = assert!(size_of::<Description>() == 48 && size_of::<VersionedTensor>() == 80);

impl VersionedTensor {
    /// The description, and whether writes are forbidden or would be lost. `None` for a major
    /// version with another layout.
    ///
    /// # Safety
    /// `tensor` must be a versioned tensor that lives for `'a`.
    pub unsafe fn read<'a>(tensor: NonNull<Self>) -> Option<(&'a Description, bool)> {
        // SAFETY: every version starts with its major number.
        if unsafe { tensor.cast::<u32>().read() } != 1 {
            return None;
        }
        // SAFETY: that number fixes the rest of the layout.
        let tensor = unsafe { tensor.as_ref() };
        Some((&tensor.description, tensor.flags & (FLAG_READ_ONLY | FLAG_IS_COPIED) != 0))
    }
}

impl Description {
    pub fn address(&self) -> u64 {
        (self.data as u64).wrapping_add(self.byte_offset)
    }

    pub fn device(&self) -> Option<Device> {
        match self.device_type {
            DEVICE_CPU | DEVICE_PINNED_HOST => Some(Device::Cpu),
            DEVICE_CUDA | DEVICE_CUDA_MANAGED => self.device_id.try_into().ok().map(Device::Cuda),
            _ => None,
        }
    }

    pub fn dtype(&self) -> Option<DType> {
        Some(match (self.type_code, self.type_bits, self.type_lanes) {
            (TYPE_E4M3_FN, 8, 1) => DType::E4M3,
            (TYPE_E5M2, 8, 1) => DType::E5M2,
            (TYPE_E8M0_FNU, 8, 1) => DType::E8M0,
            (TYPE_E2M1_FN, 4, 2) => DType::E2M1x2,
            (TYPE_BFLOAT, 16, 1) => DType::BF16,
            (TYPE_FLOAT, 16, 1) => DType::F16,
            (TYPE_FLOAT, 32, 1) => DType::F32,
            (TYPE_UINT, 8, 1) => DType::U8,
            (TYPE_INT, 32, 1) => DType::I32,
            (TYPE_INT, 64, 1) => DType::I64,
            _ => return None,
        })
    }

    pub fn element_bits(&self) -> usize {
        usize::from(self.type_bits) * usize::from(self.type_lanes)
    }

    /// Sizes and strides, which older producers leave out for row-major arrays. `None` if an axis
    /// runs backwards.
    ///
    /// # Safety
    /// The description must be one that its producer still keeps valid.
    pub unsafe fn owned_layout(&self) -> Option<(Vec<usize>, Vec<usize>)> {
        let rank = usize::try_from(self.rank).ok()?;
        // SAFETY: a pointer that is not null has `rank` entries.
        let entry = |entries: *const i64, axis: usize| unsafe {
            entries.as_ref().and_then(|_| usize::try_from(entries.add(axis).read()).ok())
        };
        let shape: Vec<_> = (0..rank).map(|axis| entry(self.shape, axis)).collect::<Option<_>>()?;
        let stride = |axis: usize| match entry(self.strides, axis) {
            None if self.strides.is_null() || shape[axis] <= 1 => {
                shape[axis + 1..].iter().try_fold(1_usize, |step, &size| step.checked_mul(size))
            }
            stride => stride,
        };
        let strides = (0..rank).map(stride).collect::<Option<_>>()?;
        Some((shape, strides))
    }

    /// Sizes and strides. A negative one reads as too large for any view.
    ///
    /// # Safety
    /// No Python code may have run since the description was made, or run while the slices live.
    pub unsafe fn layout(&self) -> Option<(&[usize], &[usize])> {
        let rank = usize::try_from(self.rank).ok()?;
        if rank == 0 {
            return Some((&[], &[]));
        }
        // SAFETY: a pointer that is not null has `rank` entries, and `usize` has 64 bits.
        let slice = |entries: *const i64| unsafe {
            (!entries.is_null()).then(|| std::slice::from_raw_parts(entries.cast::<usize>(), rank))
        };
        slice(self.shape).zip(slice(self.strides))
    }
}
