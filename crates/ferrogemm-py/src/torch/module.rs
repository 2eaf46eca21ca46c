//! A `torch.nn.Module`, read from its dictionaries. Its own `__getattr__` is slow Python.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::Torch;
use crate::call::Object;

const HOOKS: [&str; 4] =
    ["_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"];

pub struct Hooks {
    /// Each kind's name in a module, and that of the table for all modules.
    names: [[Py<PyString>; 2]; 4],
    /// Where those tables are. Programs clear one by putting another in its place.
    globals: Py<PyDict>,
}

impl Hooks {
    pub fn new(py: Python<'_>) -> PyResult<Self> {
        let interned = |name: &str| PyString::intern(py, name).unbind();
        Ok(Self {
            names: HOOKS.map(|name| [interned(name), interned(&format!("_global{name}"))]),
            globals: py.import("torch.nn.modules.module")?.dict().unbind(),
        })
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
        for [own, global] in &torch.hooks.names {
            let tables = [self.own(own.bind(py))?, torch.hooks.globals.bind(py).get_item(global)?];
            for table in tables.iter().flatten() {
                if table.is_truthy()? {
                    return Ok(false);
                }
            }
        }
        Ok(self.own(name)?.is_none()
            && self.own(intern!(py, "_compiled_call_impl"))?.is_none()
            && self.object.get_type().getattr(name)?.is(forward))
    }
}
