//! The counters by which autograd notices that a tensor changed after it was saved.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::call::Object;

pub struct Versions {
    increment: Py<PyAny>,
    /// From torch 2.5 on it takes several tensors, and skips those that have no counter.
    takes_several: bool,
}

impl Versions {
    /// `internals` is `torch._C`, whose function spares each call a frame of Python.
    pub fn new(internals: &Object<'_>) -> PyResult<Self> {
        let increment = internals.getattr("_increment_version")?;
        let takes_several = increment.call1((PyTuple::empty(internals.py()),)).is_ok();
        Ok(Self { increment: increment.unbind(), takes_several })
    }

    pub fn advance(&self, tensor: &Object<'_>) -> PyResult<()> {
        let (py, increment) = (tensor.py(), self.increment.bind(tensor.py()));
        if self.takes_several {
            increment.call1(((tensor,),))?;
        } else if !tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
            increment.call1((tensor,))?;
        }
        Ok(())
    }
}
