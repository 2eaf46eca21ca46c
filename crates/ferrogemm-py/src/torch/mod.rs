//! Everything that the binding knows about torch, which it reaches through Python alone.

mod allocator;
mod exchange;
mod module;
mod reader;
mod shared_input;
mod versions;

use allocator::Factories;
pub use allocator::TorchAllocator;
use exchange::ExchangeApi;
use ferrogemm::{DType, Device};
use module::Hooks;
pub use module::Module;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
pub use reader::Reader;
pub use shared_input::SharedInput;
use versions::Versions;

use crate::call::Object;
use crate::dtypes::{self, DTYPES};
use crate::error::Result;

/// The torch objects that calls use, looked up once.
pub struct Torch {
    internals: Py<PyAny>,
    tensor_class: Py<PyAny>,
    parameter_class: Py<PyAny>,
    tensor_api: Option<&'static ExchangeApi>,
    dtypes: Vec<(DType, Py<PyAny>)>,
    is_grad_enabled: Py<PyAny>,
    is_casting: Py<PyAny>,
    is_tracing: Py<PyAny>,
    empty_like: Py<PyAny>,
    factories: Factories,
    hooks: Hooks,
    versions: Versions,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

impl Torch {
    /// `None` until something imports torch, before which no object can be one of its tensors.
    pub fn if_imported(py: Python<'_>) -> Result<Option<&'static Self>> {
        if let Some(torch) = TORCH.get(py) {
            return Ok(Some(torch));
        }
        let modules = py.import("sys")?.getattr("modules")?;
        let is_imported = !modules.call_method1("get", ("torch",))?.is_none();
        is_imported.then(|| Self::get(py)).transpose()
    }

    pub fn get(py: Python<'_>) -> Result<&'static Self> {
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch").map_err(|error| {
                ferrogemm::Error::Unavailable(format!("install torch 2.1 or newer ({error})"))
            })?;
            let attribute = |name: &str| torch.getattr(name).map(Bound::unbind);
            // Releases before 2.8 lack types whose codes then go as plain bytes.
            let dtypes =
                DTYPES.iter().filter_map(|&(dtype, name)| match (attribute(name), dtype) {
                    (Err(_), DType::E2M1x2) => None,
                    (Err(_), DType::E8M0) => Some(attribute("uint8").map(|bytes| (dtype, bytes))),
                    (found, _) => Some(found.map(|found| (dtype, found))),
                });
            let internals = torch.getattr("_C")?;
            Ok(Self {
                tensor_class: attribute("Tensor")?,
                parameter_class: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
                tensor_api: ExchangeApi::of(&torch.getattr("Tensor")?),
                dtypes: dtypes.collect::<PyResult<_>>()?,
                is_grad_enabled: attribute("is_grad_enabled")?,
                is_casting: internals.getattr("_is_any_autocast_enabled")?.unbind(),
                is_tracing: internals.getattr("_is_tracing")?.unbind(),
                empty_like: attribute("empty_like")?,
                factories: Factories::new(&torch)?,
                hooks: Hooks::new(py)?,
                versions: Versions::new(&internals)?,
                internals: internals.unbind(),
            })
        })
    }

    pub fn is_grad_enabled(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_grad_enabled.bind(py).call0()?.is_truthy()
    }

    /// Whether autocast or `torch.jit.trace` is at work.
    pub fn is_casting_or_tracing(&self, py: Python<'_>) -> PyResult<bool> {
        let says = |question: &Py<PyAny>| question.bind(py).call0()?.is_truthy();
        Ok(says(&self.is_casting)? || says(&self.is_tracing)?)
    }

    /// A subclass may want a say in what is done with it.
    pub fn is_plain_tensor(&self, object: &Object<'_>) -> bool {
        object.get_type().is(&self.tensor_class)
    }

    /// The same for what a module holds.
    pub fn is_plain_weight(&self, object: &Object<'_>) -> bool {
        object.get_type().is(&self.parameter_class) || self.is_plain_tensor(object)
    }

    /// A new tensor whose axes lie in the same order.
    pub fn empty_like<'py>(&self, tensor: &Object<'py>) -> PyResult<Object<'py>> {
        self.empty_like.bind(tensor.py()).call1((tensor,))
    }

    /// Tells autograd that `object` was written, if it is a tensor.
    pub fn mark_written(&self, object: &Object<'_>) -> PyResult<()> {
        let (class, tensor_class) = (object.get_type(), self.tensor_class.bind(object.py()));
        let is_tensor = class.is(tensor_class) || class.is_subclass(tensor_class)?;
        if is_tensor { self.versions.advance(object) } else { Ok(()) }
    }

    /// The way to read `object`, if it is a tensor.
    pub fn reader(&self, object: &Object<'_>) -> Result<Option<Reader>> {
        let (class, tensor_class) = (object.get_type(), self.tensor_class.bind(object.py()));
        let api = if class.is(tensor_class) || class.is(&self.parameter_class) {
            self.tensor_api
        } else if class.is_subclass(tensor_class)? {
            ExchangeApi::of(&class)
        } else {
            return Ok(None);
        };
        Ok(Some(api.map_or(Reader::Attributes, Reader::Exchange)))
    }

    /// Converts a `torch.dtype`.
    pub fn dtype(&self, name: &'static str, object: &Object<'_>) -> Result<DType> {
        match self.dtypes.iter().rfind(|(_, known)| object.is(known)) {
            Some(&(dtype, _)) => Ok(dtype),
            None => Err(dtypes::unknown(name, &object.repr()?.to_string())),
        }
    }

    pub fn empty<'py>(
        &self,
        py: Python<'py>,
        shape: &[usize],
        dtype: DType,
        device: Device,
    ) -> Result<Object<'py>> {
        let known = self.dtypes.iter().find(|(known, _)| *known == dtype);
        let (_, torch_dtype) = known.ok_or_else(|| dtypes::unknown("out", dtype.name()))?;
        Ok(self.factories.row_major(self, shape, torch_dtype.bind(py), device)?)
    }
}
