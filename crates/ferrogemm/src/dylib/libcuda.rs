//! Finds the CUDA driver, without starting it.

use std::ffi::c_int;
use std::sync::OnceLock;

use libloading::Library;

use super::loader_message;
use crate::{Error, Result};

pub(crate) fn libcuda() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    let load = || {
        // SAFETY: the driver's initialisers ask nothing of the caller.
        unsafe { Library::new("libcuda.so.1") }.map_err(|error| {
            Error::Unavailable(format!(
                "the NVIDIA driver was not found ({}). Install version 545 or later; in a \
                 container, also pass the GPU through, as `docker run --gpus all` does",
                loader_message(&error)
            ))
        })
    };
    LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)
}

/// The newest CUDA release that the installed driver supports. Asking does not initialise CUDA.
pub fn driver_version() -> Result<(u32, u32)> {
    type Query = unsafe extern "C" fn(*mut c_int) -> c_int;
    let (library, mut version) = (libcuda()?, 0);
    // SAFETY: the type is the function's, and the pointer is to a live integer.
    match unsafe { library.get::<Query>("cuDriverGetVersion").map(|query| query(&mut version)) } {
        Ok(0) => Ok((version as u32 / 1000, version as u32 % 1000 / 10)),
        _ => Err(Error::Unavailable("libcuda.so.1 is not a working NVIDIA driver".into())),
    }
}
