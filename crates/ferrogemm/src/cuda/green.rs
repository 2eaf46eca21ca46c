//! Green contexts, which share a primary context's memory and modules but have only some of its
//! multiprocessors.

use std::ffi::c_int;
use std::sync::OnceLock;

use super::api::call;
use super::driver::RawStream;
use super::sys::{self, Api, GreenApi, Handle, SmResource};
use crate::Result;
use crate::dylib::libcuda;

pub(super) struct GreenContext {
    functions: &'static GreenApi,
    handle: Handle,
}

impl GreenContext {
    /// The one that a stream belongs to. For a default stream, that is the thread's current one.
    ///
    /// # Safety
    /// `stream` must be live, and some context current.
    pub unsafe fn of(api: &Api, stream: RawStream) -> Result<Option<Self>> {
        static FUNCTIONS: OnceLock<Option<GreenApi>> = OnceLock::new();
        // SAFETY: the table follows cuda.h, and the library is never unloaded.
        let resolve = || unsafe { GreenApi::resolve(libcuda().ok()?) }.ok();
        // A driver without the functions has no green contexts.
        let Some(functions) = FUNCTIONS.get_or_init(resolve) else { return Ok(None) };
        let mut handle = 0;
        // SAFETY: the pointer is to a live handle, and the caller vouches for the stream.
        match unsafe { (functions.cuStreamGetGreenCtx)(stream.0, &mut handle) } {
            0 => Ok((handle != 0).then_some(Self { functions, handle })),
            code => Err(api.error("cuStreamGetGreenCtx", code)),
        }
    }

    /// Whether the thread's current context, of which there must be one, is green and on `device`.
    pub fn is_current_on(api: &Api, device: c_int) -> Result<bool> {
        let mut current = 0;
        // SAFETY: the pointer is to a live integer, and the default stream always exists.
        unsafe {
            call!(api, cuCtxGetDevice(&mut current))?;
            Ok(current == device && Self::of(api, RawStream::default())?.is_some())
        }
    }

    /// `None` if it divides only other resources.
    pub fn sm_count(&self, api: &Api) -> Result<Option<u32>> {
        let (query, mut resource) =
            (self.functions.cuGreenCtxGetDevResource, SmResource::default());
        // SAFETY: the context outlives its stream, and the pointer is to a whole resource.
        match unsafe { query(self.handle, &mut resource, sys::RESOURCE_SM) } {
            0 => Ok(Some(resource.sm_count).filter(|&count| count > 0)),
            code => Err(api.error("cuGreenCtxGetDevResource", code)),
        }
    }
}
