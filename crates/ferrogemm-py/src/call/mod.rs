//! One call from Python. This file reads its tensors, `operand` and `page_table` its tuples, and
//! `run` runs it.

mod operand;
mod page_table;
mod run;

use std::cell::{Cell, OnceCell, RefCell};

use ferrogemm::{Device, Tensor, TensorMut};
pub use operand::Names;
use pyo3::intern;
use pyo3::prelude::*;

use crate::arrays::{self, Export};
use crate::error::{Failure, Result, catch_panic};
use crate::settings::Settings;
use crate::torch::{Reader, Torch};

pub type Object<'py> = Bound<'py, PyAny>;

/// The most tensors that one call takes out of tuples and lists.
const MAX_ITEMS: usize = 16;

/// What becomes of tensors that require grad, since no operation records any.
#[derive(Clone, Copy, PartialEq)]
pub enum Gradients {
    /// They are an error while autograd is recording, so that none is lost unnoticed.
    Refuse,
    /// They are plain data.
    Ignore,
}

/// The library of a call's first tensor, which gives the stream and makes new results.
enum Owner<'py> {
    Torch(&'static Torch, Reader),
    /// An array of another library, and that library's stream if it names one.
    Other(Object<'py>, Option<usize>),
}

/// One call from Python. The first tensor that it reads chooses the device and the stream.
pub struct Call<'py> {
    py: Python<'py>,
    torch: Option<&'static Torch>,
    settings: ferrogemm::Settings,
    refuses_gradients: bool,
    first: OnceCell<(Device, Owner<'py>)>,
    /// Keeps the items of sequences alive, since another thread could empty a list during the call.
    items: [OnceCell<Object<'py>>; MAX_ITEMS],
    item_count: Cell<usize>,
    /// Keeps the memory of other libraries' arrays alive.
    exports: RefCell<Vec<Export<'py>>>,
}

impl<'py> Call<'py> {
    /// Runs the body of a Python function.
    pub fn with<T>(
        py: Python<'py>,
        settings: Option<&Object<'py>>,
        gradients: Gradients,
        body: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        catch_panic(|| {
            let torch = Torch::if_imported(py)?;
            let watched = torch.filter(|_| gradients == Gradients::Refuse);
            body(&Self {
                py,
                torch,
                settings: Settings::read(settings)?,
                refuses_gradients: watched.map_or(Ok(false), |torch| torch.is_grad_enabled(py))?,
                first: OnceCell::new(),
                items: Default::default(),
                item_count: Cell::new(0),
                exports: RefCell::default(),
            })
        })
    }

    /// A view that the library's errors will call `name`.
    pub fn tensor<'a>(&'a self, name: &'static str, object: &'a Object<'py>) -> Result<Tensor<'a>> {
        self.read(name, object, false)
    }

    fn read<'a>(
        &'a self,
        name: &'static str,
        object: &'a Object<'py>,
        writes: bool,
    ) -> Result<Tensor<'a>> {
        let reader = self.torch.map_or(Ok(None), |torch| torch.reader(object))?;
        let Some((torch, reader)) = self.torch.zip(reader) else {
            return self.read_array(name, object, writes);
        };
        if self.refuses(object)? {
            let expected = "a tensor that needs no gradient (detach it, or use torch.no_grad())";
            return Err(Failure::invalid(name, expected, "one that requires grad"));
        }
        if let Some((Device::Cuda(_), Owner::Other(..))) = self.first.get() {
            // The work will be on another stream than torch's, which DLPack can tell it to meet.
            return reader.read(torch, name, object, |_| self.read_array(name, object, writes));
        }
        reader.read(torch, name, object, |tensor| {
            let device = tensor.device();
            self.first.get_or_init(move || (device, Owner::Torch(torch, reader)));
            Ok(tensor.named(name))
        })
    }

    /// Whether a torch tensor needs a gradient that this call would lose.
    pub fn refuses(&self, tensor: &Object<'py>) -> PyResult<bool> {
        Ok(self.refuses_gradients
            && tensor.getattr(intern!(self.py, "requires_grad"))?.is_truthy()?)
    }

    #[cold]
    fn read_array<'a>(
        &'a self,
        name: &'static str,
        array: &Object<'py>,
        writes: bool,
    ) -> Result<Tensor<'a>> {
        if !arrays::is_array(array)? {
            return Err(Failure::wrong_class(
                name,
                "a torch.Tensor or another DLPack array",
                array,
            ));
        }
        let stream = match self.first.get() {
            Some(_) => self.stream_handle()?,
            None => arrays::current_stream(array)?,
        };
        let export = Export::new(name, array, stream.unwrap_or(0))?;
        if writes && export.is_read_only {
            return Err(Failure::invalid(name, "a writable array", "a read-only one"));
        }
        // SAFETY: the call keeps the export.
        let tensor = unsafe { export.tensor(name) }?;
        self.exports.borrow_mut().push(export);
        self.first.get_or_init(|| (tensor.device(), Owner::Other(array.clone(), stream)));
        Ok(tensor.named(name))
    }

    pub fn optional<'a>(
        &'a self,
        name: &'static str,
        object: Option<&'a Object<'py>>,
    ) -> Result<Option<Tensor<'a>>> {
        object.map(|object| self.tensor(name, object)).transpose()
    }

    pub fn writable<'a>(
        &'a self,
        name: &'static str,
        object: &'a Object<'py>,
    ) -> Result<TensorMut<'a>> {
        let tensor = self.read(name, object, true)?;
        // SAFETY: the memory is writable, and each operation checks its outputs for overlap.
        Ok(unsafe { TensorMut::assume_writable(tensor) })
    }

    /// The two items of a tuple or a list, or `None` for any other object.
    pub fn pair(
        &self,
        name: &'static str,
        object: &Object<'py>,
    ) -> Result<Option<[&Object<'py>; 2]>> {
        let item = |index| operand::item(object, index).map(|item| self.keep(item));
        match operand::sequence_length(object) {
            None => Ok(None),
            Some(2) => Ok(Some([item(0)?, item(1)?])),
            Some(length) => {
                Err(Failure::invalid(name, "a pair", format!("a sequence of length {length}")))
            }
        }
    }

    fn keep(&self, item: Object<'py>) -> &Object<'py> {
        let slot = self.items.get(self.item_count.replace(self.item_count.get() + 1));
        slot.expect("no operation takes more items").get_or_init(|| item)
    }
}
