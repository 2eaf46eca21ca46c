//! CUDA graphs, for timing kernels without the host's share.

use std::ffi::c_int;
use std::time::Duration;

use super::api::call;
use super::context::Context;
use super::queue::Queue;
use super::sys;
use super::sys::{Api, Handle};
use crate::{Error, Result, Stream};

/// A driver object that is destroyed on drop.
struct Owned {
    context: Context,
    handle: Handle,
    destructor: unsafe extern "C" fn(Handle) -> c_int,
}

impl Owned {
    fn new(
        context: Context,
        create: impl FnOnce(&Api, &mut Handle) -> Result<()>,
        destructor: fn(&Api) -> unsafe extern "C" fn(Handle) -> c_int,
    ) -> Result<Self> {
        context.enter(|api| {
            let mut handle = 0;
            create(api, &mut handle)?;
            Ok(Self { context, handle, destructor: destructor(api) })
        })
    }

    fn event(context: Context) -> Result<Self> {
        // SAFETY: the pointer is to a live handle.
        let create = |api: &Api, event: &mut _| unsafe { call!(api, cuEventCreate(event, 0)) };
        Self::new(context, create, |api| api.cuEventDestroy_v2)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again, and the driver lets work in flight finish.
        let status = self.context.enter(|_| Ok(unsafe { (self.destructor)(self.handle) }));
        if !matches!(status, Ok(0)) {
            log::warn!("could not destroy a graph or an event: {status:?}");
        }
    }
}

/// Recorded launches, ready to run again on the stream that they were recorded from.
pub struct Graph {
    executable: Owned,
    start: Owned,
    end: Owned,
    queue: Queue,
}

impl Graph {
    /// Records, without running it, what `enqueue` puts on `stream`. That must not be the default
    /// stream, and `enqueue` must not upload, download or drop a buffer.
    pub fn capture(stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let queue = stream.queue().filter(|queue| queue.raw.0 != 0).ok_or_else(|| {
            Error::invalid("stream", "one from `Gpu::new_stream`", "a CPU or default stream")
        })?;
        let (context, raw) = (queue.gpu.context()?, queue.raw.0);
        // SAFETY: the stream is live.
        context.enter(|api| unsafe {
            call!(api, cuStreamBeginCapture_v2(raw, sys::CAPTURE_THREAD_LOCAL))
        })?;
        let enqueued = enqueue();
        let recording = Owned::new(
            context,
            // SAFETY: this thread began the capture.
            |api, graph| unsafe { call!(api, cuStreamEndCapture(raw, graph)) },
            |api| api.cuGraphDestroy,
        );
        let recording = enqueued.and(recording)?;
        let executable = Owned::new(
            context,
            // SAFETY: the recording is live, and the result does not depend on it.
            |api, made| unsafe {
                call!(api, cuGraphInstantiateWithFlags(made, recording.handle, 0))
            },
            |api| api.cuGraphExecDestroy,
        )?;
        let (start, end) = (Owned::event(context)?, Owned::event(context)?);
        Ok(Self { executable, start, end, queue: queue.clone() })
    }

    /// Enqueues the recorded launches.
    ///
    /// # Safety
    /// All memory that they use must still be allocated, and stay so until they finish.
    pub unsafe fn replay(&mut self) -> Result<()> {
        let Owned { context, handle, .. } = self.executable;
        // SAFETY: passed on from the caller.
        context.enter(|api| unsafe { call!(api, cuGraphLaunch(handle, self.queue.raw.0)) })
    }

    /// Replays twice and returns the device's time for the second run. The first keeps the device
    /// busy while the host submits the second.
    ///
    /// # Safety
    /// As for [`Graph::replay`].
    pub unsafe fn time(&mut self) -> Result<Duration> {
        let (start, end, stream) = (self.start.handle, self.end.handle, self.queue.raw.0);
        let (context, mut milliseconds) = (self.executable.context, 0.0);
        // SAFETY: the events are live, and the caller vouches for the replays.
        context.enter(|api| unsafe {
            self.replay()?;
            call!(api, cuEventRecord(start, stream))?;
            self.replay()?;
            call!(api, cuEventRecord(end, stream))?;
            call!(api, cuEventSynchronize(end))?;
            call!(api, cuEventElapsedTime(&mut milliseconds, start, end))
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}
