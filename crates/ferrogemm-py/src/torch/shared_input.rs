//! The quantized input that sibling layers pass on within one run of their parent's `forward`.
//!
//! That run's frame owns it, as its `f_trace`, the one attribute of a frame that takes an object. So
//! no other thread or later run can find it, and it ends with the run at the latest. Hooks on the
//! parent could do the same, but take longer than the launch that is spared.

use std::sync::{Mutex, PoisonError};

use ferrogemm::internals::QuantizedInput;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyWeakrefMethods, PyWeakrefReference};
use pyo3::{ffi, intern};

use crate::call::Object;

#[pyclass(module = "ferrogemm._native", frozen)]
struct Kept {
    input: Py<PyWeakrefReference>,
    /// The input's count of writes.
    version: u64,
    siblings: Py<PyAny>,
    /// The addresses of the siblings that have called, and what the others will find.
    state: Mutex<(Vec<usize>, Option<QuantizedInput>)>,
}

#[pymethods]
impl Kept {
    /// A tracer that passed the frame over still calls whatever is in its place.
    #[pyo3(signature = (*_event))]
    fn __call__(&self, _event: &Bound<'_, PyTuple>) {}
}

pub struct SharedInput<'py> {
    frame: Object<'py>,
    kept: Bound<'py, Kept>,
}

impl<'py> SharedInput<'py> {
    /// For the caller of the running Python function. `None` if that is no `forward`, if a debugger
    /// traces it, or if torch counts no writes to `input`.
    pub fn of_caller(input: &Object<'py>, siblings: &Object<'py>) -> PyResult<Option<Self>> {
        let py = input.py();
        if input.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
            return Ok(None);
        }
        let Some(frame) = callers_frame(py)? else { return Ok(None) };
        let version = input.getattr(intern!(py, "_version"))?.extract()?;
        let tracer = frame.getattr(intern!(py, "f_trace"))?;
        if let Ok(kept) = tracer.cast_exact::<Kept>() {
            let Kept { input: earlier, version: its_version, siblings: family, .. } = kept.get();
            let is_same = earlier.bind(py).upgrade().is_some_and(|earlier| earlier.is(input));
            if is_same && *its_version == version && siblings.eq(family)? {
                return Ok(Some(Self { frame, kept: kept.clone() }));
            }
        } else if !tracer.is_none() || !is_forward(&frame)? {
            return Ok(None);
        }
        let kept = Kept {
            input: PyWeakrefReference::new(input)?.unbind(),
            version,
            siblings: siblings.clone().unbind(),
            state: Mutex::default(),
        };
        let kept = Bound::new(py, kept)?;
        frame.setattr(intern!(py, "f_trace"), &kept)?;
        Ok(Some(Self { frame, kept }))
    }

    /// For one sibling's product. The memory goes back after the last one's.
    pub fn lend<T>(
        self,
        layer: &Object<'py>,
        product: impl FnOnce(&mut Option<QuantizedInput>) -> T,
    ) -> PyResult<T> {
        // Only the frame's own thread gets here, so nothing waits for the lock.
        let mut state = self.kept.get().state.lock().unwrap_or_else(PoisonError::into_inner);
        let (callers, quantized) = &mut *state;
        let (py, caller) = (layer.py(), layer.as_ptr().addr());
        // A loop has come round, and may have refilled its buffer in a way that torch cannot count.
        if callers.contains(&caller) {
            callers.clear();
            *quantized = None;
        }
        callers.push(caller);
        let result = product(quantized);
        if callers.len() >= self.kept.get().siblings.bind(py).len()? {
            self.frame.setattr(intern!(py, "f_trace"), py.None())?;
        }
        Ok(result)
    }
}

/// `sys._getframe` would run the audit hooks, of which some libraries install one in Python.
fn callers_frame(py: Python<'_>) -> PyResult<Option<Object<'_>>> {
    // SAFETY: the thread is attached, and the result is a borrowed frame or null.
    let running = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    let caller = running.map(|frame| frame.getattr(intern!(py, "f_back"))).transpose()?;
    Ok(caller.filter(|frame| !frame.is_none()))
}

fn is_forward(frame: &Object<'_>) -> PyResult<bool> {
    let py = frame.py();
    frame
        .getattr(intern!(py, "f_code"))?
        .getattr(intern!(py, "co_name"))?
        .eq(intern!(py, "forward"))
}
