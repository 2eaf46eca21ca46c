//! The DLPack C exchange API, major version 1: a table of functions on a tensor's class.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use ferrogemm::{DType, Device};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};

use crate::call::Object;

const DEVICE_CPU: i32 = 1;
const DEVICE_CUDA: i32 = 2;
const DEVICE_PINNED_HOST: i32 = 3;

const TYPE_INT: u8 = 0;
const TYPE_UINT: u8 = 1;
const TYPE_FLOAT: u8 = 2;
const TYPE_BFLOAT: u8 = 4;
const TYPE_E4M3_FN: u8 = 10;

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

/// `DLPackExchangeAPI`. Pointers that the binding does not follow are kept as integers.
#[repr(C)]
pub struct ExchangeApi {
    major_version: u32,
    minor_version: u32,
    older_table: usize,
    managed_tensor_functions: [usize; 3],
    describe: Option<unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int>,
    current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}

const _: () = assert!(size_of::<Description>() == 48 && size_of::<ExchangeApi>() == 56);

impl ExchangeApi {
    /// The class's table, if it has one that this module understands.
    pub fn of(class: &Object<'_>) -> Option<&'static Self> {
        let capsule = class.getattr(intern!(class.py(), "__dlpack_c_exchange_api__")).ok()?;
        let capsule = capsule.cast::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api")).ok()?;
        // SAFETY: every version of the table starts with its major version, which fixes the rest
        // of the layout. The protocol keeps the table alive as long as the process.
        let table =
            unsafe { (table.cast::<u32>().read() == 1).then(|| table.cast::<Self>().as_ref()) };
        table.filter(|table| table.describe.is_some())
    }

    /// `None` if the tensor has no description.
    ///
    /// # Safety
    /// `tensor` must be an instance of the class that this table came from.
    pub unsafe fn describe(&self, tensor: &Object<'_>) -> Option<Description> {
        let mut description = MaybeUninit::uninit();
        // SAFETY: the caller vouches for the class, and success fills the description.
        unsafe {
            if self.describe?(tensor.as_ptr(), description.as_mut_ptr()) == 0 {
                return Some(description.assume_init());
            }
        }
        drop(PyErr::take(tensor.py()));
        None
    }

    pub fn current_stream(&self, py: Python<'_>, ordinal: u32) -> PyResult<usize> {
        let mut stream = std::ptr::null_mut();
        // SAFETY: the thread is attached to the interpreter, and `stream` is writable.
        match unsafe { (self.current_stream)(DEVICE_CUDA, ordinal as i32, &raw mut stream) } {
            0 => Ok(stream as usize),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

impl Description {
    pub fn address(&self) -> u64 {
        (self.data as u64).wrapping_add(self.byte_offset)
    }

    pub fn device(&self) -> Option<Device> {
        match self.device_type {
            DEVICE_CPU | DEVICE_PINNED_HOST => Some(Device::Cpu),
            DEVICE_CUDA => self.device_id.try_into().ok().map(Device::Cuda),
            _ => None,
        }
    }

    pub fn dtype(&self) -> Option<DType> {
        Some(match (self.type_code, self.type_bits, self.type_lanes) {
            (TYPE_E4M3_FN, 8, 1) => DType::E4M3,
            (TYPE_BFLOAT, 16, 1) => DType::BF16,
            (TYPE_FLOAT, 16, 1) => DType::F16,
            (TYPE_FLOAT, 32, 1) => DType::F32,
            (TYPE_UINT, 8, 1) => DType::U8,
            (TYPE_INT, 32, 1) => DType::I32,
            (TYPE_INT, 64, 1) => DType::I64,
            _ => return None,
        })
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
