//! A `torch.nn.Module`, read from its dictionaries. Its own `__getattr__` is slow Python.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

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

    /// Its direct submodules by name, of which some may be `None`.
    pub fn children(&self) -> PyResult<Option<Bound<'py, PyDict>>> {
        Ok(self.own(intern!(self.py(), "_modules"))?.and_then(|table| table.cast_into().ok()))
    }

    /// Whether it has `count` attributes, with these very `options` or equal ones among them.
    pub fn has_attributes(&self, count: usize, options: &Bound<'py, PyDict>) -> bool {
        let holds = |(name, value): (Object<'py>, Object<'py>)| matches!(self.attributes.get_item(name), Ok(Some(own)) if own.is(&value) || own.eq(&value).unwrap_or(false));
        self.attributes.len() == count && options.iter().all(holds)
    }

    /// The one argument of a call that a kernel may stand in for. With a `forward`, that is a call
    /// of the module itself, which must come down to that method.
    pub fn fused_input(
        &self,
        torch: &Torch,
        args: &Bound<'py, PyTuple>,
        forward: Option<&Object<'py>>,
        allows_cpu: bool,
    ) -> PyResult<Option<Object<'py>>> {
        if args.len() != 1
            || !forward.map_or(Ok(true), |forward| self.only_calls(torch, forward))?
        {
            return Ok(None);
        }
        let (py, input) = (self.py(), args.get_item(0)?);
        let is_usual = torch.is_plain_tensor(&input)
            && (allows_cpu || input.getattr(intern!(py, "is_cuda"))?.is_truthy()?)
            && !torch.is_casting_or_tracing(py)?;
        Ok(is_usual.then_some(input))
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
