//! The DLPack C exchange API, major version 1: a table of functions on a tensor's class.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};

use crate::call::Object;
use crate::dlpack::{DEVICE_CUDA, Description};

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

const _: () = assert!(size_of::<ExchangeApi>() == 56);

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
