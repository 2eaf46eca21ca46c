//! The initialised CUDA driver, and its status codes as errors.

use std::ffi::{CStr, c_int};
use std::ptr;
use std::sync::OnceLock;

use super::sys;
use super::sys::Api;
use crate::dylib::{driver_version, libcuda};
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
        let api = unsafe { Self::resolve(libcuda()?) }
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
