//! A model's gated MLP as one native call, for `ferrogemm._models.mlps`.

use ferrogemm::internals::{GatedLinear, Operation, QuantizedInput};
use ferrogemm::{Activation, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyDict, PyTuple};

use super::layer::{Weights, new_result, or_general_path, rows_of};
use crate::call::{Call, Object};
use crate::error::Result;
use crate::torch::{Module, Torch};

/// The fields of `Formula` in that module.
#[derive(FromPyObject)]
struct Formula<'py>(
    [Object<'py>; 3],
    Bound<'py, PyTuple>,
    usize,
    PyBackedStr,
    Option<f32>,
    Object<'py>,
);

/// As `call_norm`. `layer_forward` is the method that a call of each projection must come down to.
#[pyfunction]
pub fn call_mlp<'py>(
    mlp: &Object<'py>,
    args: &Bound<'py, PyTuple>,
    forward: Option<&Object<'py>>,
    layer_forward: &Object<'py>,
    allows_cpu: bool,
) -> Result<Option<Object<'py>>> {
    let py = mlp.py();
    let (torch, mlp) = (Torch::get(py)?, Module::new(mlp)?);
    let Some(input) = mlp.fused_input(torch, args, forward, allows_cpu)? else { return Ok(None) };
    let (Some(formula), Some(children)) = (mlp.own(intern!(py, "_formula"))?, mlp.children()?)
    else {
        return Ok(None);
    };
    let Formula(names, helpers, width, activation, limit, types) = formula.extract()?;
    let (activation, is_joined): (Activation, _) = (activation.parse()?, names[0].eq(&names[1])?);
    if children.len() != helpers.len() + if is_joined { 2 } else { 3 }
        || !types.contains(input.getattr(intern!(py, "dtype"))?)?
        || !are_as_tried(torch, &children, &helpers)?
    {
        return Ok(None);
    }
    let [gate, up, down] = names.map(|name| weights(torch, &children, &name, layer_forward));
    let (Some(gate), Some(up), Some(down)) = (gate?, up?, down?) else { return Ok(None) };
    or_general_path(py, |call| {
        if call.refuses(&input)? {
            return Ok(None);
        }
        let (x, mut kept) = (call.tensor("x", &input)?, None);
        let features = if is_joined { 2 * width } else { width };
        let Some(first) = project(call, &gate, x, features, &mut kept)? else { return Ok(None) };
        let second = if is_joined { None } else { project(call, &up, x, width, &mut kept)? };
        drop(kept);
        let rows = |product| {
            call.tensor("gate", product).map(|it| it.as_matrix().expect("it is row-major"))
        };
        let (first, second) = (rows(&first)?, second.as_ref().map(rows).transpose()?);
        let pair = if is_joined { first.halves() } else { second.map(|up| [first, up]) };
        let Some([gate, up]) = pair else { return Ok(None) };
        let Some((linear, features)) = down.linear(call, gate)? else { return Ok(None) };
        let y = new_result(call, &x, features)?;
        let (gated, out) = (GatedLinear { linear, up, activation, limit }, rows_of(call, &y)?);
        call.on_stream(|stream| gated.dispatch(stream, [out]))?;
        Ok(Some(y))
    })
}

/// Whether the children without weights, such as the activation, still do what the trial saw.
fn are_as_tried<'py>(
    torch: &Torch,
    children: &Bound<'py, PyDict>,
    helpers: &Bound<'py, PyTuple>,
) -> PyResult<bool> {
    for helper in helpers {
        let (name, kind, forward, count, options): (Object<'_>, Object<'_>, Object<'_>, _, _) =
            helper.extract()?;
        let Some(child) = children.get_item(name)?.filter(|child| child.get_type().is(&kind))
        else {
            return Ok(false);
        };
        let child = Module::new(&child)?;
        if !child.only_calls(torch, &forward)? || !child.has_attributes(count, &options) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Those of the named child, if calling it would be one native call.
fn weights<'py>(
    torch: &Torch,
    children: &Bound<'py, PyDict>,
    name: &Object<'py>,
    forward: &Object<'py>,
) -> PyResult<Option<Weights<'py>>> {
    let Some(child) = children.get_item(name)?.filter(|child| !child.is_none()) else {
        return Ok(None);
    };
    let layer = Module::new(&child)?;
    let is_plain = layer.only_calls(torch, forward)?
        && child
            .getattr(intern!(name.py(), "_is_ours"))
            .and_then(|it| it.is_truthy())
            .unwrap_or(false);
    if is_plain { Weights::of(&layer) } else { Ok(None) }
}

/// A projection of `x` to so many `features`. Any quantized `x` is `kept` for the next.
fn project<'py>(
    call: &Call<'py>,
    weights: &Weights<'py>,
    x: Tensor<'_>,
    features: usize,
    kept: &mut Option<QuantizedInput>,
) -> Result<Option<Object<'py>>> {
    let Some((linear, _)) = weights.linear(call, x)?.filter(|&(_, n)| n == features) else {
        return Ok(None);
    };
    let y = new_result(call, &x, features)?;
    let out = rows_of(call, &y)?;
    call.on_stream(|stream| match linear.may_share(stream) {
        true => linear.run_sharing(stream, out, kept),
        false => linear.run(stream, out),
    })?;
    Ok(Some(y))
}
