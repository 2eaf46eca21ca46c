//! The CUDA driver library, loaded at run time.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;

use super::sys::{self, Api};
use crate::symbols::loader_message;
use crate::{Error, Result};

const OLDEST_VERSION: (u32, u32) = (12, 3);

/// Calls a driver function and turns its status into a `Result`.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match ($api.$function)($($argument),*) {
            0 => Ok(()),
            code => Err($api.error(stringify!($function), code)),
        }
    };
}

pub(super) use call;

fn library() -> Result<&'static Library> {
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
    let (library, mut version) = (library()?, 0);
    // SAFETY: the type is the function's, and the pointer is to a live integer.
    match unsafe { library.get::<Query>("cuDriverGetVersion").map(|query| query(&mut version)) } {
        Ok(0) => Ok((version as u32 / 1000, version as u32 % 1000 / 10)),
        _ => Err(Error::Unavailable("libcuda.so.1 is not a working NVIDIA driver".into())),
    }
}

impl Api {
    /// The initialised driver. [`Error::Unavailable`] means that there is no usable GPU.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let (major, minor) = driver_version()?;
        let too_old = |lack: &str| {
            Error::Unavailable(format!(
                "the NVIDIA driver (CUDA {major}.{minor}) {lack}. Install version 545 or later"
            ))
        };
        if (major, minor) < OLDEST_VERSION {
            return Err(too_old("is older than CUDA 12.3"));
        }
        // SAFETY: the table follows cuda.h, and the library is never unloaded.
        let api = unsafe { Self::resolve(library()?) }
            .map_err(|symbol| too_old(&format!("lacks {symbol}")))?;
        // SAFETY: no arguments but flags.
        match unsafe { call!(api, cuInit(0)) } {
            Ok(()) => Ok(api),
            Err(Error::Driver { code: sys::ERROR_NO_DEVICE, .. }) => Err(Error::Unavailable(
                "the NVIDIA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES".into(),
            )),
            Err(error) => Err(Error::Unavailable(format!("CUDA does not start: {error}"))),
        }
    }

    #[cold]
    pub fn error(&self, call: &'static str, code: c_int) -> Error {
        let mut text = ptr::null();
        // SAFETY: on success the driver points `text` at a static C string.
        let text = unsafe {
            let known = (self.cuGetErrorString)(code, &mut text) == 0 && !text.is_null();
            if known { CStr::from_ptr(text) } else { c"unknown error" }
        };
        Error::Driver { call, code, message: text.to_string_lossy().into_owned() }
    }
}
