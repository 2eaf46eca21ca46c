//! `ferrogemm.quantize` and `ferrogemm.dequantize`.

use ferrogemm::{Block, DType, Dequantize, Quantize, ScaleRule, Tensor, TensorScale};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyTuple;

use crate::call::{Call, Gradients, Names, Object, scalar};
use crate::error::{Failure, Result};

/// The name of a format, its blocks, and the types of its values and scales.
type Format = (&'static str, Block, DType, DType);

const FORMATS: [Format; 8] = [
    ("token", Block::PerToken, DType::E4M3, DType::F32),
    ("channel", Block::PerChannel, DType::E4M3, DType::F32),
    ("block", Block::PerBlock, DType::E4M3, DType::F32),
    ("row", Block::PerRow, DType::E4M3, DType::F32),
    ("mxfp8", Block::Mx, DType::E4M3, DType::E8M0),
    ("mxfp8_e5m2", Block::Mx, DType::E5M2, DType::E8M0),
    ("mxfp4", Block::Mx, DType::U8, DType::E8M0),
    ("nvfp4", Block::Nv, DType::U8, DType::E4M3),
];

const SCALE_RULES: [(&str, ScaleRule); 2] =
    [("floor", ScaleRule::Floor), ("ceil", ScaleRule::Ceil)];

/// The body of `ferrogemm.quantize`, which names the results. A tensor scale is among them only if
/// this call found it.
#[pyfunction]
#[pyo3(signature = (x, block, power_of_two, out, settings, scale_rule=None, tensor_scale=None, /))]
pub fn quantize<'py>(
    x: &Object<'py>,
    block: &Object<'py>,
    power_of_two: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
    scale_rule: Option<&Object<'py>>,
    tensor_scale: Option<&Object<'py>>,
) -> Result<Bound<'py, PyTuple>> {
    let py = x.py();
    Call::with(py, settings, Gradients::Refuse, |call| {
        let x = call.tensor("x", x)?;
        let format @ (_, block, value_type, _) =
            named("block", block, &FORMATS, |format| format.0)?;
        let power_of_two = scalar("power_of_two", power_of_two, "a bool")?.unwrap_or(false);
        let mut quantize = Quantize::new(x, block).power_of_two_scales(power_of_two);
        if let Some(rule) = scale_rule {
            quantize =
                quantize.scale_rule(named("scale_rule", rule, &SCALE_RULES, |rule| rule.0)?.1);
        }
        let finds_scale = block == Block::Nv && tensor_scale.is_none();
        let results = results(call, &x, format, finds_scale, out)?;
        let (mut values, mut scales) =
            (call.writable("values", &results[0])?, call.writable("scales", &results[1])?);
        let found = values.as_tensor().dtype();
        if found != value_type {
            return Err(Failure::invalid("values", format!("type {value_type}"), found));
        }
        if let Some(scale) = call.optional("tensor_scale", tensor_scale.or(results.get(2)))? {
            quantize = quantize.tensor_scale(scale);
        }
        let found_scale =
            results.get(2).map(|out| call.writable("tensor_scale", out)).transpose()?;
        call.run(|stream| {
            if let Some(out) = found_scale {
                // Nothing may be written before all arguments have passed.
                quantize.check(stream, values.reborrow(), scales.reborrow())?;
                TensorScale::new(x).run(stream, out)?;
            }
            quantize.run(stream, values, scales)
        })?;
        Ok(PyTuple::new(py, results)?)
    })
}

/// The items of `out`, or new tensors.
fn results<'py>(
    call: &Call<'py>,
    x: &Tensor<'_>,
    (_, block, value_type, scale_type): Format,
    finds_scale: bool,
    out: Option<&Object<'py>>,
) -> Result<Vec<Object<'py>>> {
    if let Some(out) = out {
        let (items, expected) = match finds_scale {
            true => {
                (call.triple(out)?.map(|items| items.to_vec()), "(values, scales, tensor_scale)")
            }
            false => {
                (call.pair("out", out)?.map(|items| items.to_vec()), "a pair (values, scales)")
            }
        };
        return items.ok_or_else(|| Failure::wrong_class("out", expected, out));
    }
    // The library refuses an `x` without rows and columns.
    let (batch, &[rows, cols]) = x.shape().split_last_chunk().unwrap_or((&[], &[0, 0]));
    let stored_cols = if value_type == DType::U8 { cols / 2 } else { cols };
    let mut results = vec![
        call.empty(&[batch, &[rows, stored_cols]].concat(), value_type)?,
        call.empty(&[batch, &block.scale_shape(rows, cols)].concat(), scale_type)?,
    ];
    if finds_scale {
        results.push(call.empty(batch, DType::F32)?);
    }
    Ok(results)
}

/// Multiplies FP8 or FP4 values by their scales, and returns the result.
///
/// `x` is a pair of values and scales, whose shapes give the blocks, or NVFP4's triple. Without
/// `out` or `out_dtype` the result is BF16.
#[pyfunction]
#[pyo3(signature = (x, *, out=None, out_dtype=None, settings=None))]
pub fn dequantize<'py>(
    x: &Object<'py>,
    out: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(x.py(), settings, Gradients::Refuse, |call| {
        let x = call.factor(Names { values: "values", scales: "scales" }, x)?;
        let dequantize = Dequantize::new(x.into());
        let shape = || dequantize.shape();
        call.run_into(out, out_dtype, DType::BF16, shape, |stream, out| dequantize.run(stream, out))
    })
}

/// The choice whose name is the string `object`.
fn named<T: Copy>(
    argument: &'static str,
    object: &Object<'_>,
    choices: &[T],
    name: impl Fn(&T) -> &'static str,
) -> Result<T> {
    let text = object.extract::<PyBackedStr>().ok();
    choices.iter().find(|choice| text.as_deref() == Some(name(choice))).copied().ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|choice| format!("'{}'", name(choice))).collect();
        Failure::invalid(argument, format!("one of {}", names.join(", ")), format!("{object:?}"))
    })
}
