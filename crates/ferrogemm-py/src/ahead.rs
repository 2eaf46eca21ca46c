//! Compiling a model's kernels in the background.

use std::time::Duration;

use ferrogemm::internals::{self, is_rehearsing, rehearse_product};
use ferrogemm::{DeviceSpec, Operand, Tensor};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::call::{Call, Object};
use crate::error::{Result, catch_panic};
use crate::wheels;

/// How long Ctrl-C may go unnoticed.
const PATIENCE: Duration = Duration::from_millis(100);

/// The kernels that the process has yet to compile ahead of their calls.
#[pyclass(module = "ferrogemm._native", frozen)]
pub struct Backlog;

#[pymethods]
impl Backlog {
    /// Runs `calls`, whose operations compute nothing, and queues their kernels for every token
    /// count. Tests lower `most_tokens`, and name a model of `gpu` to stand in for the CPU.
    #[staticmethod]
    #[pyo3(signature = (calls, most_tokens=None, gpu=None))]
    fn rehearse(calls: &Object<'_>, most_tokens: Option<usize>, gpu: Option<&str>) -> Result<()> {
        wheels::offer(calls.py())?;
        close_at_exit(calls.py())?;
        let most_tokens = most_tokens.unwrap_or(internals::Backlog::MOST_TOKENS);
        let stand_in = gpu.map(DeviceSpec::named).transpose()?;
        catch_panic(|| {
            Ok(internals::Backlog::shared().rehearse(most_tokens, stand_in, || calls.call0())??)
        })
        .map(drop)
    }

    /// Returns once nothing is left, or raises the first failure since the last wait.
    #[staticmethod]
    fn wait(py: Python<'_>) -> Result<()> {
        while !py.detach(|| internals::Backlog::shared().wait(PATIENCE))? {
            py.check_signals()?;
        }
        Ok(())
    }

    /// How many distinct kernels were ever queued.
    #[staticmethod]
    fn kernel_count() -> usize {
        internals::Backlog::shared().kernel_count()
    }
}

/// Lets the compiles that have begun end, since NVRTC must not be unloaded under them.
#[pyfunction]
fn close(py: Python<'_>) {
    internals::Backlog::shared().close();
    // Neither a failure nor a second Ctrl-C matters now.
    let _ = Backlog::wait(py);
}

fn close_at_exit(py: Python<'_>) -> PyResult<()> {
    static REGISTERED: PyOnceLock<()> = PyOnceLock::new();
    let register =
        || py.import("atexit")?.call_method1("register", (wrap_pyfunction!(close, py)?,));
    REGISTERED.get_or_try_init(py, || register().map(drop)).copied()
}

impl<'py> Call<'py> {
    /// In a rehearsal, a plain or labelled product belongs to a layer, and its rows are tokens.
    #[inline]
    pub fn rehearse_product(
        &self,
        operands: [&Operand<'_>; 2],
        labels: Option<&Object<'py>>,
        out_dtype: Option<&Object<'py>>,
    ) -> Result<()> {
        let Some(dtype) = out_dtype.filter(|_| is_rehearsing()) else { return Ok(()) };
        let labels: Option<Tensor<'_>> = self.optional("labels", labels)?;
        let dtype = self.float_dtype("out_dtype", dtype)?;
        self.on_stream(|stream| rehearse_product(stream, operands.map(|x| *x), labels, dtype))
    }
}
