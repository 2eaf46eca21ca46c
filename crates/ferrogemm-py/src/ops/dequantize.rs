//! `ferrogemm.dequantize`.

use ferrogemm::Dequantize;
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Object};
use crate::error::Result;

/// Multiplies FP8, FP4 or INT4 values by their scales, and returns the result.
///
/// `x` is a pair of values and scales, whose shapes give the blocks, or NVFP4's triple. Either
/// may end with its Format, as INT4 must. Without `out` or `out_dtype` the result is BF16.
#[pyfunction]
#[pyo3(signature = (x, *, out=None, out_dtype=None, settings=None))]
pub fn dequantize<'py>(
    x: &Object<'py>,
    out: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(x.py(), settings, Gradients::Refuse, |call| {
        call.run(&Dequantize::new(call.lone_operand(x)?), ["out"], out, out_dtype)
    })
}
