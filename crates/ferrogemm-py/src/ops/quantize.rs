//! `ferrogemm.quantize`.

use ferrogemm::{Quantize, ScaleRule};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object};
use crate::error::Result;
use crate::format::Format;
use crate::options::{Given, choice, flag};

const SCALE_RULES: &[(&str, ScaleRule)] = &[("floor", ScaleRule::Floor), ("ceil", ScaleRule::Ceil)];

/// The body of `ferrogemm.quantize`, which names the results. A tensor scale is among them only if
/// this call found it, and zero points if the format has them.
#[pyfunction]
pub fn quantize<'py>(
    x: &Object<'py>,
    block: &Object<'py>,
    power_of_two: Option<&Object<'py>>,
    scale_rule: Option<&Object<'py>>,
    tensor_scale: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(x.py(), settings, Gradients::Refuse, |call| {
        let rule = scale_rule.map(|rule| choice("scale_rule", rule, SCALE_RULES)).transpose()?;
        let (x, format) = (call.tensor("x", x)?, Format::read("block", block)?);
        let quantize = Quantize::to(x, format)
            .given(flag("power_of_two", power_of_two)?, Quantize::power_of_two_scales)
            .given(rule, Quantize::scale_rule)
            .given(call.optional("tensor_scale", tensor_scale)?, Quantize::tensor_scale);
        match quantize.finds_tensor_scale() {
            true => call.run(&quantize, ["values", "scales", "tensor_scale"], out, None),
            false if format.has_zero_points() => {
                call.run(&quantize, ["values", "scales", "zero_points"], out, None)
            }
            false => call.run(&quantize, ["values", "scales"], out, None),
        }
    })
}
