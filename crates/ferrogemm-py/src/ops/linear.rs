//! The product behind `ferrogemm.linear`.

use ferrogemm::Linear;
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Names, Object};
use crate::error::Result;
use crate::format::Format;
use crate::options::Given;

const X: Names = Names { values: "x", scales: "x's scales" };
pub const WEIGHT: Names = Names { values: "weight", scales: "weight's scales" };

/// `x @ weight.T + bias` for a matrix `x`, which is quantized to suit the weight if need be.
#[pyfunction]
pub fn linear<'py>(
    x: &Object<'py>,
    weight: &Object<'py>,
    bias: Option<&Object<'py>>,
    activation_format: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(x.py(), settings, Gradients::Refuse, |call| {
        let (x, weight) = (call.operand(X, x)?, call.operand(WEIGHT, weight)?);
        let format = activation_format.map(|format| Format::read("activation_format", format));
        let linear = Linear::of_quantized(x, weight)
            .given(call.optional("bias", bias)?, Linear::bias)
            .given(format.transpose()?, Linear::activation_format);
        call.run(&linear, ["out"], None, out_dtype)
    })
}
