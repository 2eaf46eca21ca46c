//! The product behind `ferrogemm.linear`.

use ferrogemm::Linear;
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Names, Object};
use crate::error::Result;

const WEIGHT: Names = Names { values: "weight", scales: "weight's scales" };

/// `x @ weight.T + bias` for a matrix `x`, which is quantized to suit the weight.
#[pyfunction]
#[pyo3(signature = (x, weight, bias, out_dtype, settings, /))]
pub fn linear<'py>(
    x: &Object<'py>,
    weight: &Object<'py>,
    bias: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(x.py(), settings, Gradients::Refuse, |call| {
        let (x, weight) = (call.tensor("x", x)?, call.factor(WEIGHT, weight)?);
        let linear = Linear::new(x, weight);
        let linear = call.optional("bias", bias)?.map_or(linear, |bias| linear.bias(bias));
        let shape = || match (x.shape(), weight.values.shape()) {
            (&[m, _], &[n, _]) => vec![m, n],
            _ => vec![0],
        };
        call.run_into(None, out_dtype, x.dtype(), shape, |stream, out| linear.run(stream, out))
    })
}
