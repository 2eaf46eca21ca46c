//! Runs any operation on the call's stream, into given or new outputs.

use std::array;

use ferrogemm::internals::{Operation, Output};
use ferrogemm::{DType, Device, Gpu, Stream};
use pyo3::types::PyTuple;

use super::operand::{item, sequence_length};
use super::{Call, Object, Owner};
use crate::error::{Failure, Result};
use crate::torch::TorchAllocator;
use crate::{arrays, dtypes, wheels};

impl<'py> Call<'py> {
    /// Writes `out` if it is given, and else new tensors that the operation describes. Returns the
    /// one output, or a tuple of several, as which `out` comes too. `names` are for messages, and
    /// `out_dtype` is the type of the first.
    pub fn run<const N: usize>(
        &self,
        operation: &(impl Operation<N> + Sync),
        names: [&'static str; N],
        out: Option<&Object<'py>>,
        out_dtype: Option<&Object<'py>>,
    ) -> Result<Object<'py>> {
        let asked = out_dtype.map(|dtype| self.float_dtype("out_dtype", dtype)).transpose()?;
        let outputs = match out {
            Some(out) => unpack(out, names)?,
            None => {
                let mut outputs = operation.outputs()?;
                outputs[0].dtype = asked.unwrap_or(outputs[0].dtype);
                try_each(|index| self.empty(&outputs[index]))?
            }
        };
        self.dispatch(operation, array::from_fn(|index| (names[index], &outputs[index])), asked)?;
        if out.is_some() {
            self.mark_written(&outputs)?;
        }
        match &outputs[..] {
            [only] => Ok(only.clone()),
            several => Ok(PyTuple::new(self.py, several)?.into_any()),
        }
    }

    /// For functions whose outputs are required arguments, each with its name.
    pub fn write<const N: usize>(
        &self,
        operation: &(impl Operation<N> + Sync),
        outputs: [(&'static str, &Object<'py>); N],
    ) -> Result<()> {
        self.dispatch(operation, outputs, None)?;
        self.mark_written(outputs.map(|(_, output)| output))
    }

    /// So that a backward pass which needs what the outputs held fails, as after torch's own writes.
    pub fn mark_written<'a>(&self, outputs: impl IntoIterator<Item = &'a Object<'py>>) -> Result<()>
    where
        'py: 'a,
    {
        let Some(torch) = self.torch else { return Ok(()) };
        Ok(outputs.into_iter().try_for_each(|output| torch.mark_written(output))?)
    }

    fn dispatch<const N: usize>(
        &self,
        operation: &(impl Operation<N> + Sync),
        outputs: [(&'static str, &Object<'py>); N],
        asked: Option<DType>,
    ) -> Result<()> {
        let views = try_each(|index| self.writable(outputs[index].0, outputs[index].1))?;
        let dtype = views[0].as_tensor().dtype();
        if let Some(asked) = asked.filter(|&asked| asked != dtype) {
            return Err(Failure::invalid("out_dtype", format!("{dtype}, the type of out"), asked));
        }
        self.on_stream(|stream| operation.dispatch(stream, views))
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
    pub fn empty(&self, Output { dtype, shape }: &Output) -> Result<Object<'py>> {
        let dtype = dtypes::of_new_tensor(*dtype);
        match self.first.get().expect("results follow the inputs") {
            (device, Owner::Torch(torch, _)) => torch.empty(self.py, shape, dtype, *device),
            (_, Owner::Other(like, _)) => arrays::empty(like, shape, dtype),
        }
    }

    /// Runs the library's side on the current stream. Other Python threads go on meanwhile:
    /// the CPU computes at once, and a GPU call may have to compile or wait for room in its queue.
    pub fn on_stream(
        &self,
        work: impl FnOnce(&Stream) -> ferrogemm::Result<()> + Send,
    ) -> Result<()> {
        let stream = self.stream()?;
        // Nothing else would order the work before that of a library which hides its stream.
        let must_wait = matches!(self.first.get(), Some((_, Owner::Other(_, None))));
        Ok(self.py.detach(|| {
            work(&stream)?;
            if must_wait { stream.synchronize() } else { Ok(()) }
        })?)
    }

    pub(super) fn stream_handle(&self) -> Result<Option<usize>> {
        Ok(match self.first.get() {
            Some(&(Device::Cuda(ordinal), Owner::Torch(torch, reader))) => {
                Some(reader.current_stream(self.py, torch, ordinal)?)
            }
            Some(&(_, Owner::Other(_, stream))) => stream,
            _ => None,
        })
    }

    /// The current one, under the call's settings.
    pub fn stream(&self) -> Result<Stream> {
        let Some((Device::Cuda(ordinal), owner)) = self.first.get() else {
            return Ok(Stream::cpu().with_settings(self.settings));
        };
        wheels::offer(self.py)?;
        let gpu = Gpu::open(*ordinal)?;
        // SAFETY: libraries' streams belong to the primary context, and the current one outlives the call.
        let stream = unsafe { Stream::from_raw(&gpu, self.stream_handle()?.unwrap_or(0)) };
        let stream = stream.with_settings(self.settings);
        Ok(match owner {
            Owner::Torch(..) => stream.with_allocator(&TorchAllocator),
            Owner::Other(..) => stream,
        })
    }
}

/// The tensors of an `out` argument.
fn unpack<'py, const N: usize>(out: &Object<'py>, names: [&str; N]) -> Result<[Object<'py>; N]> {
    if N == 1 {
        return Ok(array::from_fn(|_| out.clone()));
    }
    let expected = || format!("{}({})", if N == 2 { "a pair " } else { "" }, names.join(", "));
    match sequence_length(out) {
        Some(length) if length == N => try_each(|index| Ok(item(out, index)?)),
        Some(length) => {
            Err(Failure::wrong_type("out", expected(), format!("a sequence of length {length}")))
        }
        None => Err(Failure::wrong_class("out", &expected(), out)),
    }
}

/// `array::try_from_fn`, which is not stable yet.
fn try_each<T, const N: usize>(mut make: impl FnMut(usize) -> Result<T>) -> Result<[T; N]> {
    let mut made = [const { None }; N];
    for (index, slot) in made.iter_mut().enumerate() {
        *slot = Some(make(index)?);
    }
    Ok(made.map(|item| item.expect("the loop has made each")))
}
