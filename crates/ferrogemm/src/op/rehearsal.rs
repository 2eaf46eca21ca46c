//! Calls that are noted instead of run, so that their kernels can be found for other token counts.

use std::cell::RefCell;
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Job, Operation, Output};
use crate::cuda::recorder::{RecordedKernel, Recorder};
use crate::tensor::Layout;
use crate::{DType, Device, Gpu, Operand, Result, Settings, Stream, Tensor, TensorMut};

/// Plans depend on no coarser alignment.
const ALIGNMENT: u64 = 256;

/// A layer's call for one token, cut loose from its memory. Calls that print the same need the same
/// kernels.
pub trait LayerCall: Debug + Send + Sync {
    /// The call for this many tokens.
    ///
    /// # Safety
    /// The stream must only record.
    unsafe fn make(&self, stream: &Stream, tokens: usize) -> Result<()>;

    /// If it has groups, the tokens that give their mean one more row.
    fn tokens_per_row(&self) -> Option<usize> {
        None
    }
}

/// One call of a rehearsal.
pub(crate) struct Noted {
    pub gpu: Gpu,
    pub settings: Settings,
    /// Those that it needs at its own size.
    pub kernels: Vec<RecordedKernel>,
    pub layer: Option<Arc<dyn LayerCall>>,
}

struct Notes {
    /// Stands in for the CPU.
    gpu: Option<Gpu>,
    calls: Vec<Noted>,
}

thread_local!(static NOTES: RefCell<Option<Notes>> = const { RefCell::new(None) });
/// Over all threads. It spares the usual call a look at its thread's notes.
static REHEARSALS: AtomicUsize = AtomicUsize::new(0);

/// Whether this thread's calls are only noted.
#[inline]
pub fn is_rehearsing() -> bool {
    REHEARSALS.load(Ordering::Relaxed) > 0
        && NOTES.try_with(|notes| notes.borrow().is_some()).unwrap_or(false)
}

/// Notes the calls that `work` makes on this thread, which leave their outputs as they are. Calls
/// on the CPU count as calls on the `stand_in`, if there is one.
pub(crate) fn rehearse<T>(stand_in: Option<Gpu>, work: impl FnOnce() -> T) -> (T, Vec<Noted>) {
    struct Outer(Option<Notes>);
    impl Drop for Outer {
        fn drop(&mut self) {
            NOTES.set(self.0.take());
            REHEARSALS.fetch_sub(1, Ordering::Relaxed);
        }
    }
    REHEARSALS.fetch_add(1, Ordering::Relaxed);
    let _outer = Outer(NOTES.replace(Some(Notes { gpu: stand_in, calls: Vec::new() })));
    let result = work();
    (result, NOTES.take().map_or(Vec::new(), |notes| notes.calls))
}

#[cold]
pub(crate) fn note(
    stream: &Stream,
    job: &impl Job,
    layer: Option<Arc<dyn LayerCall>>,
) -> Result<()> {
    let own = stream.queue().map(|queue| queue.gpu.clone());
    let Some(gpu) = own.or_else(|| NOTES.with_borrow(|notes| notes.as_ref()?.gpu.clone())) else {
        return Ok(());
    };
    let (recorder, settings) = (Arc::<Recorder>::default(), stream.settings());
    // SAFETY: a recorder follows no address.
    unsafe { job.run(recorder.stream(gpu.spec().clone()).queue(), settings)? };
    let call = Noted { gpu, settings, kernels: recorder.kernels(), layer };
    NOTES.with_borrow_mut(|notes| notes.as_mut().map(|notes| notes.calls.push(call)));
    Ok(())
}

/// Moves views to a recorder's device, far apart and aligned as they were.
#[derive(Default)]
pub(crate) struct Placeholders(u64);

impl Placeholders {
    pub fn tensor(&mut self, tensor: Tensor<'_>) -> Tensor<'static> {
        self.0 += 1;
        let address = (self.0 << 56) + tensor.address() % ALIGNMENT;
        // SAFETY: only a `LayerCall` holds it, which gives it to a recorder.
        unsafe { tensor.moved(address, Device::Cuda(0), *tensor.layout()) }
    }

    pub fn operand(&mut self, operand: Operand<'_>) -> Operand<'static> {
        let Operand { scale_block, format, is_transposed, .. } = operand;
        let [scales, tensor_scale, zero_points] =
            [operand.scales, operand.tensor_scale, operand.zero_points]
                .map(|part| part.map(|part| self.tensor(part)));
        let values = self.tensor(operand.values);
        Operand { values, scales, tensor_scale, zero_points, scale_block, format, is_transposed }
    }
}

/// A row-major placeholder with so many times the rows, or the entries if it is a vector.
pub(crate) fn with_tokens(tensor: Tensor<'static>, tokens: usize) -> Result<Tensor<'static>> {
    let mut shape = tensor.shape().to_vec();
    shape[tensor.shape().len().saturating_sub(2)] *= tokens;
    // SAFETY: it is still a placeholder.
    Ok(unsafe { tensor.moved(tensor.address(), tensor.device(), Layout::row_major(&shape)?) })
}

/// The same for activations, whose scales belong to one token each.
pub(crate) fn activations(x: Operand<'static>, tokens: usize) -> Result<Operand<'static>> {
    let scales = x.scales.map(|scales| with_tokens(scales, tokens)).transpose()?;
    Ok(Operand { values: with_tokens(x.values, tokens)?, scales, ..x })
}

/// Makes a call on placeholders, whose first result has this type.
///
/// # Safety
/// The stream must only record.
pub(crate) unsafe fn record<const OUTPUTS: usize>(
    call: &impl Operation<OUTPUTS>,
    stream: &Stream,
    dtype: DType,
) -> Result<()> {
    let outputs = (1..).zip(call.outputs()?).map(|(place, output): (u64, Output)| {
        let (dtype, shape) = (if place == 1 { dtype } else { output.dtype }, output.shape);
        let (device, layout) = (stream.device(), Layout::row_major(&shape)?);
        // SAFETY: passed on from the caller. No placeholder lies this low.
        unsafe { TensorMut::from_raw_parts(place << 54, dtype, device, &shape, layout.strides()) }
    });
    let outputs: Vec<_> = outputs.collect::<Result<_>>()?;
    call.dispatch(stream, outputs.try_into().expect("there is one for each output"))
}
