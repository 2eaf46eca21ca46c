//! What every operation does around the library: read arguments, find the stream, run.

use std::cell::{Cell, OnceCell, RefCell};

use ferrogemm::{DType, Device, Error, Gpu, Operand, Stream, Tensor, TensorMut};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::PyOverflowError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyList, PyTuple};

use crate::arrays::{self, Export};
use crate::error::{Failure, Result, catch_panic};
use crate::settings::Settings;
use crate::torch::{Reader, Torch, TorchAllocator};
use crate::wheels;

pub type Object<'py> = Bound<'py, PyAny>;

/// The most (values, scales) arguments that one operation takes.
const MAX_PAIRS: usize = 4;

/// What becomes of tensors that require grad, since no operation records any.
#[derive(Clone, Copy, PartialEq)]
pub enum Gradients {
    /// They are an error while autograd is recording, so that none is lost unnoticed.
    Refuse,
    /// They are plain data.
    Ignore,
}

/// What messages call the two halves of an FP8 operand.
#[derive(Clone, Copy)]
pub struct Names {
    pub values: &'static str,
    pub scales: &'static str,
}

impl Names {
    pub const A: Self = Self { values: "a", scales: "a's scales" };
    pub const B: Self = Self { values: "b", scales: "b's scales" };
}

/// An operand whose parts can still be inspected.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub values: Tensor<'a>,
    pub scales: Option<Tensor<'a>>,
    pub tensor_scale: Option<Tensor<'a>>,
    /// The K of one scale, where a recipe states it.
    pub scale_block: Option<usize>,
}

impl<'a> From<Tensor<'a>> for Factor<'a> {
    fn from(values: Tensor<'a>) -> Self {
        Self { values, scales: None, tensor_scale: None, scale_block: None }
    }
}

impl<'a> From<Factor<'a>> for Operand<'a> {
    fn from(factor: Factor<'a>) -> Self {
        let values = factor.values;
        let operand = factor.scales.map_or(values.into(), |scales| Operand::scaled(values, scales));
        let operand = factor.scale_block.map_or(operand, |block| operand.scale_block(block));
        factor.tensor_scale.map_or(operand, |scale| operand.tensor_scale(scale))
    }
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
    /// The caller's name for what the library calls `out`.
    output_name: Cell<&'static str>,
    /// Keeps the items of pairs alive, since another thread could empty a list during the call.
    pairs: [OnceCell<[Object<'py>; 2]>; MAX_PAIRS],
    triples: [OnceCell<[Object<'py>; 3]>; MAX_PAIRS],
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
                output_name: Cell::new("out"),
                pairs: Default::default(),
                triples: Default::default(),
                exports: RefCell::default(),
            })
        })
    }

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
        if self.refuses_gradients
            && object.getattr(intern!(self.py, "requires_grad"))?.is_truthy()?
        {
            let expected = "a tensor that needs no gradient (detach it, or use torch.no_grad())";
            return Err(Failure::invalid(name, expected, "one that requires grad"));
        }
        let tensor = reader.read(torch, name, object)?;
        if let (Device::Cuda(_), Owner::Other(..)) =
            self.first.get_or_init(|| (tensor.device(), Owner::Torch(torch, reader)))
        {
            // The work will be on another stream than torch's, which DLPack can tell it to meet.
            return self.read_array(name, object, writes);
        }
        Ok(tensor)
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
        Ok(tensor)
    }

    pub fn optional<'a>(
        &'a self,
        name: &'static str,
        object: Option<&'a Object<'py>>,
    ) -> Result<Option<Tensor<'a>>> {
        object.map(|object| self.tensor(name, object)).transpose()
    }

    /// The operation's main output, which the library's messages call `out`.
    pub fn output<'a>(
        &'a self,
        name: &'static str,
        object: &'a Object<'py>,
    ) -> Result<TensorMut<'a>> {
        self.output_name.set(name);
        self.writable(name, object)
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

    /// The two items of a tuple or list, or `None` for any other kind of object.
    pub fn pair<'a>(
        &'a self,
        name: &'static str,
        object: &'a Object<'py>,
    ) -> Result<Option<&'a [Object<'py>; 2]>> {
        match sequence_length(object) {
            None => Ok(None),
            Some(2) => Ok(Some(keep(&self.pairs, [object.get_item(0)?, object.get_item(1)?]))),
            Some(length) => {
                let found = format!("a sequence of length {length}");
                Err(Failure::invalid(name, "a pair (values, scales)", found))
            }
        }
    }

    /// The items of a tuple or list of three, or `None` for anything else.
    pub fn triple<'a>(&'a self, object: &'a Object<'py>) -> Result<Option<&'a [Object<'py>; 3]>> {
        if sequence_length(object) != Some(3) {
            return Ok(None);
        }
        let items = [object.get_item(0)?, object.get_item(1)?, object.get_item(2)?];
        Ok(Some(keep(&self.triples, items)))
    }

    /// A tensor, a pair of values and scales, or those and NVFP4's scale for the whole tensor.
    pub fn factor<'a>(&'a self, names: Names, object: &'a Object<'py>) -> Result<Factor<'a>> {
        let (values, scales, tensor_scale) = match self.triple(object)? {
            Some([values, scales, tensor_scale]) => (values, Some(scales), Some(tensor_scale)),
            None => match self.pair(names.values, object)? {
                Some([values, scales]) => (values, Some(scales), None),
                None => (object, None, None),
            },
        };
        Ok(Factor {
            values: self.tensor(names.values, values)?,
            scales: self.optional(names.scales, scales)?,
            tensor_scale: self.optional("tensor_scale", tensor_scale)?,
            scale_block: None,
        })
    }

    /// A type of the first tensor's library that results can be rounded to.
    pub fn float_dtype(&self, name: &'static str, object: &Object<'py>) -> Result<DType> {
        let dtype = match self.first.get() {
            Some((_, Owner::Torch(torch, _))) => torch.dtype(name, object),
            _ => arrays::dtype(name, object),
        };
        match dtype? {
            dtype @ (DType::BF16 | DType::F16 | DType::F32) => Ok(dtype),
            dtype => Err(Failure::invalid(name, "bf16, f16 or f32", dtype)),
        }
    }

    /// A new row-major tensor on the call's device.
    pub fn empty(&self, shape: &[usize], dtype: DType) -> Result<Object<'py>> {
        match self.first.get().expect("results follow the inputs") {
            (device, Owner::Torch(torch, _)) => torch.empty(self.py, shape, dtype, *device),
            (_, Owner::Other(like, _)) => arrays::empty(like, shape, dtype),
        }
    }

    /// Runs the library's side on the current stream. Other Python threads go on meanwhile:
    /// the CPU computes at once, and a GPU call may have to compile or wait for room in its queue.
    pub fn run<T: Send>(
        &self,
        work: impl FnOnce(&Stream) -> ferrogemm::Result<T> + Send,
    ) -> Result<T> {
        let stream = self.stream()?.with_settings(self.settings);
        // Nothing else would order the work before that of a library which hides its stream.
        let must_wait = matches!(self.first.get(), Some((_, Owner::Other(_, None))));
        let result = self.py.detach(|| {
            let value = work(&stream)?;
            if must_wait { stream.synchronize().map(|()| value) } else { Ok(value) }
        });
        result.map_err(|mut error| {
            if let Error::InvalidArgument { argument, .. } = &mut error
                && *argument == "out"
            {
                *argument = self.output_name.get();
            }
            error.into()
        })
    }

    /// [`Call::run`] under the native API's rule for results: write `out` if it is given, else a
    /// new tensor of `out_dtype` or `default_dtype`, and return it.
    pub fn run_into(
        &self,
        out: Option<&Object<'py>>,
        out_dtype: Option<&Object<'py>>,
        default_dtype: DType,
        shape: impl FnOnce() -> Vec<usize>,
        work: impl FnOnce(&Stream, TensorMut<'_>) -> ferrogemm::Result<()> + Send,
    ) -> Result<Object<'py>> {
        let asked = out_dtype.map(|dtype| self.float_dtype("out_dtype", dtype)).transpose()?;
        let out = match out {
            Some(out) => out.clone(),
            None => self.empty(&shape(), asked.unwrap_or(default_dtype))?,
        };
        let view = self.output("out", &out)?;
        let dtype = view.as_tensor().dtype();
        if let Some(asked) = asked.filter(|&asked| asked != dtype) {
            return Err(Failure::invalid("out_dtype", format!("{dtype}, the type of out"), asked));
        }
        self.run(|stream| work(stream, view))?;
        Ok(out)
    }

    fn stream_handle(&self) -> Result<Option<usize>> {
        Ok(match self.first.get() {
            Some(&(Device::Cuda(ordinal), Owner::Torch(torch, reader))) => {
                Some(reader.current_stream(self.py, torch, ordinal)?)
            }
            Some(&(_, Owner::Other(_, stream))) => stream,
            _ => None,
        })
    }

    fn stream(&self) -> Result<Stream> {
        let Some((Device::Cuda(ordinal), owner)) = self.first.get() else {
            return Ok(Stream::cpu());
        };
        wheels::offer(self.py)?;
        let gpu = Gpu::open(*ordinal)?;
        // SAFETY: libraries' streams belong to the primary context, and the current one outlives the call.
        let stream = unsafe { Stream::from_raw(&gpu, self.stream_handle()?.unwrap_or(0)) };
        Ok(match owner {
            Owner::Torch(..) => stream.with_allocator(&TorchAllocator),
            Owner::Other(..) => stream,
        })
    }
}

fn sequence_length(object: &Object<'_>) -> Option<usize> {
    let of_list = || object.cast::<PyList>().ok().map(|list| list.len());
    object.cast::<PyTuple>().ok().map(|tuple| tuple.len()).or_else(of_list)
}

fn keep<T>(slots: &[OnceCell<T>], items: T) -> &T {
    let slot = slots.iter().find(|slot| slot.get().is_none());
    slot.expect("no operation takes more sequences").get_or_init(|| items)
}

/// An optional argument that is a plain Python value.
pub fn scalar<'py, T: FromPyObjectOwned<'py>>(
    name: &'static str,
    object: Option<&Object<'py>>,
    expected: &str,
) -> Result<Option<T>> {
    let Some(object) = object else { return Ok(None) };
    // A tensor would convert too, but by waiting for its device.
    let is_array = !object.is_instance_of::<PyFloat>() && arrays::is_array(object)?;
    match (!is_array).then(|| object.extract::<T>().map_err(Into::<PyErr>::into)) {
        Some(Ok(value)) => Ok(Some(value)),
        Some(Err(error)) if error.is_instance_of::<PyOverflowError>(object.py()) => {
            Err(Failure::invalid(name, expected, "a number that is out of range"))
        }
        _ => Err(Failure::wrong_class(name, expected, object)),
    }
}
