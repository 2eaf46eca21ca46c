//! `ferrogemm.quantize` and `ferrogemm.dequantize`.

use ferrogemm::{Block, DType, Dequantize, Quantize, Tensor};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::call::{Call, Gradients, Names, Object, scalar};
use crate::error::{Failure, Result};

/// The body of `ferrogemm.quantize`, which names the two results.
#[pyfunction]
#[pyo3(signature = (x, block, power_of_two, out, settings, /))]
pub fn quantize<'py>(
    x: &Object<'py>,
    block: &Object<'py>,
    power_of_two: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<(Object<'py>, Object<'py>)> {
    Call::with(x.py(), settings, Gradients::Refuse, |call| {
        let (x, block) = (call.tensor("x", x)?, read_block(block)?);
        let power_of_two = scalar("power_of_two", power_of_two, "a bool")?.unwrap_or(false);
        let [values, scales] = match out {
            Some(out) => call
                .pair("out", out)?
                .cloned()
                .ok_or_else(|| Failure::wrong_class("out", "a pair (values, scales)", out))?,
            None => [
                call.empty(x.shape(), DType::E4M3)?,
                call.empty(&scale_shape(&x, block), DType::F32)?,
            ],
        };
        let views = (call.writable("values", &values)?, call.writable("scales", &scales)?);
        let quantize = Quantize::new(x, block).power_of_two_scales(power_of_two);
        call.run(|stream| quantize.run(stream, views.0, views.1))?;
        Ok((values, scales))
    })
}

/// Multiplies E4M3 values by their FP32 scales, and returns the result.
///
/// `x` is a pair of values and scales, whose shapes give the blocks. Without `out` or `out_dtype`
/// the result is BF16.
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
        let shape = || x.values.shape().to_vec();
        call.run_into(out, out_dtype, DType::BF16, shape, |stream, out| dequantize.run(stream, out))
    })
}

fn read_block(object: &Object<'_>) -> Result<Block> {
    match object.extract::<PyBackedStr>().as_deref() {
        Ok("token") => Ok(Block::PerToken),
        Ok("channel") => Ok(Block::PerChannel),
        Ok("block") => Ok(Block::PerBlock),
        Ok("row") => Ok(Block::PerRow),
        _ => Err(Failure::invalid(
            "block",
            "'token', 'channel', 'block' or 'row'",
            format!("{object:?}"),
        )),
    }
}

/// Empty for an `x` without rows and columns, which the library refuses.
fn scale_shape(x: &Tensor<'_>, block: Block) -> Vec<usize> {
    match x.shape() {
        [batch @ .., rows, cols] => [batch, &block.scale_shape(*rows, *cols)].concat(),
        _ => vec![0],
    }
}
