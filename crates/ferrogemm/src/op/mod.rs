//! The contract of an operation, and the one dispatch that runs it on any device.

pub(crate) mod rehearsal;
mod temporary;

use std::sync::Arc;

use rehearsal::LayerCall;
pub(crate) use temporary::Temporary;

use crate::cuda::queue::Queue;
use crate::{DType, Device, Result, Settings, Stream, Tensor, TensorMut};

/// The tensor to make for a result, where the caller brings none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// The usual type. An operation may write others too.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
}

impl Output {
    pub(crate) fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec() }
    }
}

/// A call's inputs and options, which need only this many outputs to be complete.
pub trait Operation<const OUTPUTS: usize> {
    /// The outputs for these inputs. It fails if they imply none, but need not check them fully.
    fn outputs(&self) -> Result<[Output; OUTPUTS]>;

    /// Checks every argument, once for all devices. The job touches only these tensors, and writes
    /// only the outputs.
    fn validate(&self, outputs: [&Tensor<'_>; OUTPUTS], device: Device) -> Result<impl Job>;

    /// The same call for any number of tokens, if a model's layers make such calls.
    fn as_layer(&self, _outputs: [&Tensor<'_>; OUTPUTS]) -> Option<Arc<dyn LayerCall>> {
        None
    }

    /// Validates, then computes on the stream's device.
    fn dispatch(&self, stream: &Stream, outputs: [TensorMut<'_>; OUTPUTS]) -> Result<()> {
        let outputs = outputs.each_ref().map(TensorMut::as_tensor);
        let validate = || self.validate(outputs.each_ref(), stream.device());
        if rehearsal::is_rehearsing() {
            let job = validate()?;
            return rehearsal::note(stream, &job, self.as_layer(outputs.each_ref()));
        }
        stream.submit(|| {
            let job = validate()?;
            // SAFETY: the job describes views on that device. They are borrowed for this call, and a
            // graph keeps their memory for its replays.
            Ok(move |queue: Option<&Queue>, settings| unsafe { job.run(queue, settings) })
        })
    }
}

/// A validated call, reduced to addresses, strides and sizes.
///
/// Whatever follows such addresses is unsafe, on the same terms as [`Job::run`]. A graph on the CPU
/// runs a job again on new contents, so validation must not depend on any.
pub trait Job: Send + 'static {
    /// Whether there is nothing to write. Neither back end sees such a job.
    fn is_empty(&self) -> bool;

    /// Computes on the host.
    ///
    /// # Safety
    /// As for [`Job::run`].
    unsafe fn cpu(&self, settings: Settings) -> Result<()>;

    /// Plans, compiles if need be, and enqueues.
    ///
    /// # Safety
    /// As for [`Job::run`].
    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()>;

    /// Runs on the queue's GPU, or without one on the host.
    ///
    /// # Safety
    /// The job must describe memory of that device which outlasts the work, with outputs that
    /// nothing else uses.
    unsafe fn run(&self, queue: Option<&Queue>, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match queue {
                _ if self.is_empty() => Ok(()),
                Some(queue) => self.gpu(queue, settings),
                None => self.cpu(settings),
            }
        }
    }
}

/// A job that only some calls have.
impl<Work: Job> Job for Option<Work> {
    fn is_empty(&self) -> bool {
        self.as_ref().is_none_or(Job::is_empty)
    }

    unsafe fn cpu(&self, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.iter().try_for_each(|job| unsafe { job.cpu(settings) })
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        self.iter().try_for_each(|job| unsafe { job.gpu(queue, settings) })
    }
}

/// One job after the other.
impl<First: Job, Second: Job> Job for (First, Second) {
    fn is_empty(&self) -> bool {
        self.0.is_empty() && self.1.is_empty()
    }

    unsafe fn cpu(&self, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { self.0.run(None, settings).and_then(|()| self.1.run(None, settings)) }
    }

    unsafe fn gpu(&self, queue: &Queue, settings: Settings) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            self.0.run(Some(queue), settings).and_then(|()| self.1.run(Some(queue), settings))
        }
    }
}
