//! The products behind the engines' layers, for `ferrogemm._engines`.

use ferrogemm::internals::Sublayer;
use pyo3::prelude::*;

use super::linear::WEIGHT;
use crate::call::{Call, Gradients, Names, Object};
use crate::error::{Failure, Result};

const DOWN: Names = Names { values: "down", scales: "down's scales" };

/// A linear layer of a matrix `x`, or with `down` a gated MLP whose gates and ups are `weight`.
///
/// With a `norm_weight` it takes the RMSNorm of `x`. With a `residual` too it takes that of their
/// sum, which is a second result.
#[pyfunction]
pub fn sublayer<'py>(
    x: &Object<'py>,
    residual: Option<&Object<'py>>,
    norm_weight: Option<&Object<'py>>,
    eps: f32,
    weight: &Object<'py>,
    bias: Option<&Object<'py>>,
    down: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(x.py(), settings, Gradients::Ignore, |call| {
        let (x, weight) = (call.tensor("x", x)?, call.operand(WEIGHT, weight)?);
        let sublayer = match (down, call.optional("bias", bias)?) {
            (None, bias) => Sublayer::linear(x, weight, bias),
            (Some(down), None) => Sublayer::mlp(x, weight, call.operand(DOWN, down)?),
            (Some(_), Some(_)) => return Err(Failure::invalid("bias", "none in an MLP", "one")),
        };
        match (call.optional("norm_weight", norm_weight)?, call.optional("residual", residual)?) {
            (None, None) => call.run(&sublayer, ["out"], None, None),
            (None, Some(_)) => Err(Failure::invalid("residual", "none without a norm", "one")),
            (Some(norm), None) => call.run(&sublayer.normalized(norm, eps), ["out"], None, None),
            (Some(norm), Some(residual)) => {
                let sublayer = sublayer.added_and_normalized(residual, norm, eps);
                call.run(&sublayer, ["out", "sum"], None, None)
            }
        }
    })
}
