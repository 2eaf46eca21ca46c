//! Work that is captured once and replayed, on any device.

use std::cell::Cell;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::allocation::Claim;
use super::driver::RawGraph;
use super::event::Event;
use super::queue::Queue;
use super::scratch::GraphScratch;
use super::submit::Uses;
use crate::{Error, Result, Settings, Stream};

type HostStep = Box<dyn Fn() -> Result<()> + Send>;

/// Calls that [`Stream::capture`] recorded, with their addresses, sizes and options fixed.
///
/// On a GPU it is a CUDA graph, and on the CPU a list of the calls. It borrows nothing, so its
/// buffers can be written and read between replays, and it keeps their memory alive if they are
/// dropped.
///
/// ```
/// use ferrogemm::{Gemm, Gpu, Stream, bf16};
///
/// let stream = if Gpu::count() > 0 { Gpu::open(0)?.new_stream()? } else { Stream::cpu() };
/// let weights = stream.upload(&[bf16::ONE; 64])?;
/// let (mut x, mut y) = (stream.zeros::<bf16>(64)?, stream.zeros::<f32>(1)?);
/// let mut graph = stream.capture(|stream| {
///     Gemm::new(x.tensor(&[1, 64])?, weights.tensor(&[64, 1])?).run(stream, y.tensor_mut(&[1, 1])?)
/// })?;
/// for step in 0..3 {
///     stream.write(&[bf16::ONE], &mut x, step)?;
///     graph.replay()?;
///     assert_eq!(stream.download(&y)?, [1.0 + step as f32]);
/// }
/// # Ok::<(), ferrogemm::Error>(())
/// ```
pub struct Graph {
    stream: Stream,
    executable: Option<RawGraph>,
    recorded: Recorded,
    /// Follows its last work, unless the stream is the library's. Another's handle may be that of
    /// the per-thread default stream, which would not order the graph's scratch memory.
    last_use: Option<Event>,
    _scratch: Option<Arc<GraphScratch>>,
}

#[derive(Default)]
struct Recorded {
    uses: Uses,
    host_steps: Vec<HostStep>,
}

impl Graph {
    /// Enqueues the recorded calls on the stream that they were captured from.
    ///
    /// On the CPU it fails, instead of racing, if another thread is using a buffer that one of the
    /// two writes.
    pub fn replay(&mut self) -> Result<()> {
        refuse_stray_work()?;
        let Recorded { uses, host_steps } = &self.recorded;
        let Some((queue, graph)) = self.stream.queue().zip(self.executable) else {
            let steps = || host_steps.iter().try_for_each(|step| step());
            return uses.claimed(Claim::ReplayedWrite, steps);
        };
        self.follow_last_use()?;
        // SAFETY: the graph holds its memory, whose frees wait for this stream.
        unsafe { queue.gpu.driver().launch_graph(graph, queue.raw)? };
        self.mark_last_use()
    }

    fn follow_last_use(&self) -> Result<()> {
        self.last_use.as_ref().map_or(Ok(()), |event| self.stream.wait(event))
    }

    fn mark_last_use(&mut self) -> Result<()> {
        if self.stream.queue().is_some_and(|queue| queue.own().is_none()) {
            self.last_use = Some(self.stream.record()?);
        }
        Ok(())
    }
}

// SAFETY: the steps, which alone are not `Sync`, are reached only through `&mut self`.
unsafe impl Sync for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        let Some((queue, graph)) = self.stream.queue().zip(self.executable) else { return };
        // SAFETY: it is not used again, and the driver lets a replay in flight finish.
        let destroyed = unsafe { queue.gpu.driver().destroy_graph(graph) };
        if let Err(error) = self.follow_last_use().and(destroyed) {
            log::warn!("could not destroy a graph: {error}");
        }
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Graph(on {})", self.stream.device())
    }
}

/// What the clones of a capturing stream share.
pub(super) struct Capture {
    /// `None` once the capture has ended. It is locked for the whole of a call, so that the end
    /// cannot come between a call's kernels.
    recorded: Mutex<Option<Recorded>>,
    accepts_foreign: bool,
}

impl Capture {
    fn recorded(&self) -> MutexGuard<'_, Option<Recorded>> {
        self.recorded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    pub fn add(
        &self,
        stream: &Stream,
        work: impl Fn(Option<&Queue>, Settings) -> Result<()> + Send + 'static,
        uses: &Uses,
        has_foreign: bool,
    ) -> Result<()> {
        if has_foreign && !self.accepts_foreign {
            let expected = "views of `Buffer`s, which a graph can keep alive";
            let found = "a view of other memory, which needs `capture_unchecked`";
            return Err(Error::invalid("capture", expected, found));
        }
        let (mut recorded, settings) = (self.recorded(), stream.settings());
        let recorded = recorded.as_mut().ok_or_else(|| {
            Error::invalid("stream", "one that takes work", "that of a capture which has ended")
        })?;
        recorded.uses.extend(uses);
        match stream.queue() {
            Some(queue) => work(Some(queue), settings)?,
            None => recorded.host_steps.push(Box::new(move || work(None, settings))),
        }
        Ok(())
    }
}

impl fmt::Debug for Capture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Capture")
    }
}

thread_local!(static IS_CAPTURING: Cell<bool> = const { Cell::new(false) });

/// A closure that names the outer stream by mistake would run that call once, and never again.
#[inline]
pub(super) fn refuse_stray_work() -> Result<()> {
    if IS_CAPTURING.get() {
        return Err(Error::invalid("stream", "the one that `capture` gave its closure", "another"));
    }
    Ok(())
}

/// Ends a capture, even if its closure panics.
struct Session<'s> {
    stream: &'s Stream,
    capture: Arc<Capture>,
    /// Nothing else knows this stream, so all that it is given passes through `capture`.
    queue: Option<Queue>,
    was_capturing: bool,
}

impl<'s> Session<'s> {
    fn begin(stream: &'s Stream, accepts_foreign: bool) -> Result<Self> {
        stream.refuse_capture("capture")?;
        let queue = stream.queue().map(Queue::begin_capture).transpose()?;
        let recorded = Mutex::new(Some(Recorded::default()));
        let capture = Arc::new(Capture { recorded, accepts_foreign });
        Ok(Self { stream, capture, queue, was_capturing: IS_CAPTURING.replace(true) })
    }

    /// `None` the second time.
    fn end(&mut self) -> Option<Result<Graph>> {
        let recorded = self.capture.recorded().take()?;
        IS_CAPTURING.set(self.was_capturing);
        // SAFETY: the stream is live, and capturing.
        let end = |queue: &Queue| unsafe { queue.gpu.driver().end_capture(queue.raw) };
        let executable = self.queue.as_ref().map(end).transpose();
        self.stream.queue().inspect(|queue| recorded.uses.add_user(queue));
        let _scratch = self.queue.take().and_then(|queue| queue.graph_scratch);
        let stream = self.stream.clone();
        Some(executable.and_then(|executable| {
            let mut graph = Graph { stream, executable, recorded, last_use: None, _scratch };
            graph.mark_last_use().map(|()| graph)
        }))
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

impl Stream {
    /// Records, without running them, the operations and device copies that `enqueue` puts on the
    /// stream that it is given. They may use only views of [`Buffer`](crate::Buffer)s.
    ///
    /// Anything else that involves that stream is refused, and so is this thread's work on any
    /// other. Kernels are compiled as needed, so no call has to be warm.
    pub fn capture(&self, enqueue: impl FnOnce(&Self) -> Result<()>) -> Result<Graph> {
        self.capture_with(false, enqueue)
    }

    /// As [`Stream::capture`], but the calls may also use memory that something else owns.
    ///
    /// # Safety
    /// At each replay, and until its work has finished, that memory must meet the terms of
    /// [`Tensor::from_raw_parts`](crate::Tensor::from_raw_parts), or of
    /// [`TensorMut::from_raw_parts`](crate::TensorMut::from_raw_parts) if it is written.
    pub unsafe fn capture_unchecked(
        &self,
        enqueue: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Graph> {
        self.capture_with(true, enqueue)
    }

    fn capture_with(
        &self,
        accepts_foreign: bool,
        enqueue: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<Graph> {
        let mut session = Session::begin(self, accepts_foreign)?;
        enqueue(&self.capturing(session.queue.clone(), session.capture.clone()))?;
        session.end().expect("only the session ends its capture")
    }

    /// For what a replay could not repeat.
    pub(crate) fn refuse_capture(&self, action: &str) -> Result<()> {
        match self.capture_in_progress() {
            Some(_) => Err(Error::invalid(
                "stream",
                format!("one that can {action}"),
                "that of a capture, which takes only operations and device copies",
            )),
            None => Ok(()),
        }
    }
}
