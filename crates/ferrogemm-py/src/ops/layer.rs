//! A frozen layer's call with nothing of Python in it, for `ferrogemm._models.eager`.
//!
//! Each call reads the layer's tensors anew, which takes no longer than checking a copy of their
//! addresses would. `None` leaves a call to the general path, which also explains any mistake.

use ferrogemm::internals::Output;
use ferrogemm::{DType, Linear, Tensor, TensorMut};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::linear::WEIGHT;
use crate::call::{Call, Gradients, Object};
use crate::error::Result;
use crate::format::Format;
use crate::options::Given;
use crate::torch::{Module, SharedInput, Torch};

/// `layer(*args)`, if torch would do no more than call this `forward` of its class.
#[pyfunction]
pub fn call_layer<'py>(
    layer: &Object<'py>,
    args: &Bound<'py, PyTuple>,
    forward: &Object<'py>,
) -> Result<Option<Object<'py>>> {
    let (torch, layer) = (Torch::get(layer.py())?, Module::new(layer)?);
    if args.len() != 1 || !layer.only_calls(torch, forward)? {
        return Ok(None);
    }
    let siblings = layer.own(intern!(args.py(), "_siblings"))?;
    product(torch, &layer, &args.get_item(0)?, siblings.as_ref())
}

/// `layer.forward(x)`.
#[pyfunction]
pub fn run_layer<'py>(layer: &Object<'py>, x: &Object<'py>) -> Result<Option<Object<'py>>> {
    product(Torch::get(x.py())?, &Module::new(layer)?, x, None)
}

fn product<'py>(
    torch: &Torch,
    layer: &Module<'_, 'py>,
    input: &Object<'py>,
    siblings: Option<&Object<'py>>,
) -> Result<Option<Object<'py>>> {
    let py = input.py();
    if !torch.is_plain_tensor(input) || torch.is_casting_or_tracing(py)? {
        return Ok(None);
    }
    let Some(weights) = Weights::of(layer)? else { return Ok(None) };
    or_general_path(py, |call| {
        // Training over frozen layers should not pay for an exception on each call.
        if call.refuses(input)? {
            return Ok(None);
        }
        let x = call.tensor("x", input)?;
        let Some((linear, features)) = weights.linear(call, x)? else { return Ok(None) };
        let y = new_result(call, &x, features)?;
        let (out, stream) = (rows_of(call, &y)?, call.stream()?);
        let siblings = siblings.filter(|_| linear.may_share(&stream));
        match siblings.map(|names| SharedInput::of_caller(input, names)).transpose()?.flatten() {
            Some(shared) => shared.lend(layer.object, |kept| {
                py.detach(|| linear.run_sharing(&stream, out, kept))
            })??,
            None => py.detach(|| linear.run(&stream, out))?,
        }
        Ok(Some(y))
    })
}

/// A module's native call, which gives `None` where an argument is at fault.
pub(super) fn or_general_path<'py>(
    py: Python<'py>,
    body: impl FnOnce(&Call<'py>) -> Result<Option<Object<'py>>>,
) -> Result<Option<Object<'py>>> {
    Call::with(py, None, Gradients::Refuse, body)
        .or_else(|failure| if failure.blames_argument(py) { Ok(None) } else { Err(failure) })
}

/// Like `x`, but for its last axis.
pub(super) fn new_result<'py>(
    call: &Call<'py>,
    x: &Tensor<'_>,
    features: usize,
) -> Result<Object<'py>> {
    let shape = [&x.shape()[..x.shape().len() - 1], &[features]].concat();
    call.empty(&Output { dtype: x.dtype(), shape })
}

pub(super) fn rows_of<'a, 'py>(call: &'a Call<'py>, new: &'a Object<'py>) -> Result<TensorMut<'a>> {
    Ok(call.writable("out", new)?.into_matrix().expect("a new tensor is row-major"))
}

/// What a layer holds at the time of a call.
pub(super) struct Weights<'py> {
    values: Object<'py>,
    scales: Object<'py>,
    third: Option<Object<'py>>,
    bias: Option<Object<'py>>,
    format: Option<Object<'py>>,
}

impl<'py> Weights<'py> {
    pub fn of(layer: &Module<'_, 'py>) -> PyResult<Option<Self>> {
        let py = layer.py();
        let ([Some(values), Some(scales), third], Some(bias)) =
            (parts_of(layer)?, layer.parameter(intern!(py, "bias"))?)
        else {
            return Ok(None);
        };
        let (bias, format) =
            ((!bias.is_none()).then_some(bias), layer.own(intern!(py, "_format"))?);
        Ok(Some(Self { values, scales, third, bias, format }))
    }

    /// The layer over the rows of `x`, and its N. `None` if `x` would need a copy or a cast.
    pub fn linear<'a>(
        &'a self,
        call: &'a Call<'py>,
        x: Tensor<'a>,
    ) -> Result<Option<(Linear<'a>, usize)>> {
        let Self { values, scales, third, bias, format } = self;
        let format = format.as_ref().and_then(Format::cast);
        let weight = call.scaled(WEIGHT, [values, scales], third.as_ref(), format)?;
        let needs_cast = x.dtype() == DType::F32 && weight.values_per_element() > 1;
        let (Some(rows), &[features, _], false) =
            (x.as_matrix(), weight.values().shape(), needs_cast)
        else {
            return Ok(None);
        };
        let bias = call.optional("bias", bias.as_ref())?;
        Ok(Some((Linear::new(rows, weight).given(bias, Linear::bias), features)))
    }
}

/// The values, the scales and any third tensor, which the layer's `_names` lists.
fn parts_of<'py>(layer: &Module<'_, 'py>) -> PyResult<[Option<Object<'py>>; 3]> {
    let mut parts = [const { None }; 3];
    let Some(names) = layer.own(intern!(layer.py(), "_names"))? else { return Ok(parts) };
    for (part, name) in parts.iter_mut().zip(names.cast::<PyTuple>()?.iter_borrowed()) {
        *part = layer.buffer_or_parameter(&name)?;
        if part.is_none() {
            return Ok([const { None }; 3]);
        }
    }
    Ok(parts)
}
