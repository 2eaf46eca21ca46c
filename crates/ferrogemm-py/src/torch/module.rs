//! A `torch.nn.Module`, read from its dictionaries. Its own `__getattr__` is slow Python.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::Torch;
use crate::call::Object;

const HOOKS: [&str; 4] =
    ["_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"];

/// Each kind of hook, by its name in a module and with the table of those for all modules.
pub struct Hooks(Vec<(Py<PyString>, Py<PyAny>)>);

impl Hooks {
    pub fn new(py: Python<'_>) -> PyResult<Self> {
        let source = py.import("torch.nn.modules.module")?;
        let kind = |name| {
            let global = source.getattr(format!("_global{name}"))?;
            Ok((PyString::intern(py, name).unbind(), global.unbind()))
        };
        HOOKS.into_iter().map(kind).collect::<PyResult<_>>().map(Self)
    }
}

pub struct Module<'a, 'py> {
    pub object: &'a Object<'py>,
    attributes: Bound<'py, PyDict>,
}

impl<'a, 'py> Module<'a, 'py> {
    pub fn new(object: &'a Object<'py>) -> PyResult<Self> {
        let attributes = object.getattr(intern!(object.py(), "__dict__"))?.cast_into()?;
        Ok(Self { object, attributes })
    }

    pub fn py(&self) -> Python<'py> {
        self.object.py()
    }

    /// An attribute of the instance, unless that is `None`.
    pub fn own(&self, name: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        Ok(self.attributes.get_item(name)?.filter(|value| !value.is_none()))
    }

    /// It may be registered as `None`.
    pub fn parameter(&self, name: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        self.entry(intern!(self.py(), "_parameters"), name)
    }

    pub fn buffer_or_parameter(&self, name: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        match self.entry(intern!(self.py(), "_buffers"), name)? {
            None => self.parameter(name),
            buffer => Ok(buffer),
        }
    }

    fn entry(&self, table: &Object<'py>, name: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        let table = self.own(table)?.and_then(|table| table.cast_into::<PyDict>().ok());
        table.map_or(Ok(None), |table| table.get_item(name))
    }

    /// Whether calling it means calling `forward`, with no hook, wrapper, override or compiled form.
    pub fn only_calls(&self, torch: &Torch, forward: &Object<'py>) -> PyResult<bool> {
        let (py, name) = (self.py(), intern!(self.py(), "forward"));
        for (kind, global) in &torch.hooks.0 {
            let own = self.own(kind.bind(py))?;
            if global.is_truthy(py)? || own.map_or(Ok(false), |hooks| hooks.is_truthy())? {
                return Ok(false);
            }
        }
        Ok(self.own(name)?.is_none()
            && self.own(intern!(py, "_compiled_call_impl"))?.is_none()
            && self.object.get_type().getattr(name)?.is(forward))
    }
}
