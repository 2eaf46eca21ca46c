//! `ferrogemm.rms_norm`, and a model's norm as one native call, for `ferrogemm._models.norms`.

use ferrogemm::RmsNorm;
use ferrogemm::internals::{Operation, Output};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyTuple};

use super::layer::or_general_path;
use crate::call::{Call, Gradients, Object};
use crate::error::Result;
use crate::format::Format;
use crate::options::{Given, float};
use crate::torch::{Module, Torch};

/// Returns `x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last axis, in the type of `x`.
///
/// With a `residual` it returns the norm of `x + residual` and that sum, and `out` is such a pair.
/// An output may be `x` or `residual` itself.
///
/// With a `format`, "token" or "mxfp8", values and scales stand in place of the norm, in `out` too.
#[pyfunction]
#[pyo3(signature = (x, weight, eps, *, residual=None, offset=None, format=None, out=None, settings=None))]
pub fn rms_norm<'py>(
    x: &Object<'py>,
    weight: &Object<'py>,
    eps: &Object<'py>,
    residual: Option<&Object<'py>>,
    offset: Option<&Object<'py>>,
    format: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(x.py(), settings, Gradients::Refuse, |call| {
        let eps = float("eps", Some(eps))?.expect("it is given");
        let norm = RmsNorm::new(call.tensor("x", x)?, call.tensor("weight", weight)?, eps)
            .given(float("offset", offset)?, RmsNorm::offset);
        let format = format.map(|format| Format::read("format", format)).transpose()?;
        match (call.optional("residual", residual)?, format) {
            (None, None) => call.run(&norm, ["out"], out, None),
            (Some(residual), None) => {
                call.run(&norm.with_residual(residual), ["out", "sum"], out, None)
            }
            (None, Some(format)) => {
                call.run(&norm.quantized(format), ["values", "scales"], out, None)
            }
            (Some(residual), Some(format)) => {
                let norm = norm.quantized_with_residual(format, residual);
                call.run(&norm, ["values", "scales", "sum"], out, None)
            }
        }
    })
}

/// `norm(*args)`, if torch would do no more than call this `forward` of its class. Without one it
/// is `norm.forward(*args)`. `None` leaves the call to the module's own code, as on the CPU unless
/// a test allows that.
#[pyfunction]
pub fn call_norm<'py>(
    norm: &Object<'py>,
    args: &Bound<'py, PyTuple>,
    forward: Option<&Object<'py>>,
    allows_cpu: bool,
) -> Result<Option<Object<'py>>> {
    let py = norm.py();
    let (torch, norm) = (Torch::get(py)?, Module::new(norm)?);
    let Some(input) = norm.fused_input(torch, args, forward, allows_cpu)? else { return Ok(None) };
    let (Some(formula), Some(weight)) =
        (norm.own(intern!(py, "_formula"))?, norm.parameter(intern!(py, "weight"))?)
    else {
        return Ok(None);
    };
    let (eps_name, offset, width, keeps_layout, types): (Object<'_>, f32, usize, bool, Object<'_>) =
        formula.extract()?;
    let eps = norm.own(&eps_name)?.and_then(|eps| eps.cast_into::<PyFloat>().ok());
    let (Some(eps), true) = (eps, torch.is_plain_weight(&weight)) else { return Ok(None) };
    let dtype = intern!(py, "dtype");
    if !types.contains((input.getattr(dtype)?, weight.getattr(dtype)?))? {
        return Ok(None);
    }
    or_general_path(py, |call| {
        if call.refuses(&weight)? || call.refuses(&input)? {
            return Ok(None);
        }
        let (x, weight) = (call.tensor("x", &input)?, call.tensor("weight", &weight)?);
        if weight.shape() != [width] {
            return Ok(None);
        }
        let moving = x.strides().iter().zip(x.shape()).filter(|&(_, &size)| size > 1);
        // The caller may transpose the result back and view it.
        let y = match keeps_layout && !moving.rev().is_sorted() {
            true => torch.empty_like(&input)?,
            false => call.empty(&Output { dtype: x.dtype(), shape: x.shape().to_vec() })?,
        };
        let norm = RmsNorm::new(x, weight, eps.value() as f32).offset(offset);
        let out = call.writable("out", &y)?;
        call.on_stream(|stream| norm.dispatch(stream, [out]))?;
        Ok(Some(y))
    })
}
