//! `ferrogemm.activate`.

use ferrogemm::{Activate, Activation};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::call::{Call, Gradients, Object};
use crate::error::{Failure, Result};
use crate::format::Format;
use crate::options::{Given, scalar};

/// Turns each gate and its up into one number, in their type. `activation` is as for `moe`.
///
/// With a `format`, "token" or "mxfp8", it returns the pair (values, scales), and `out` is one too.
#[pyfunction]
#[pyo3(signature = (
    gate, up, activation=None, *, clamp=None, situ_betas=None, format=None, out=None, settings=None
))]
#[pyo3(text_signature = "(gate, up, activation='swiglu', *, clamp=None, situ_betas=None, \
    format=None, out=None, settings=None)")]
pub fn activate<'py>(
    gate: &Object<'py>,
    up: &Object<'py>,
    activation: Option<&Object<'py>>,
    clamp: Option<&Object<'py>>,
    situ_betas: Option<&Object<'py>>,
    format: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(gate.py(), settings, Gradients::Refuse, |call| {
        let activation = read_activation(activation, situ_betas)?.unwrap_or_default();
        let activate =
            Activate::new(call.tensor("gate", gate)?, call.tensor("up", up)?, activation)
                .given(scalar("clamp", clamp, "a float or None")?, Activate::clamp);
        match format.map(|format| Format::read("format", format)).transpose()? {
            Some(format) => call.run(&activate.quantized(format), ["values", "scales"], out, None),
            None => call.run(&activate, ["out"], out, None),
        }
    })
}

pub fn read_activation(
    name: Option<&Object<'_>>,
    betas: Option<&Object<'_>>,
) -> Result<Option<Activation>> {
    let name = scalar::<PyBackedStr>("activation", name, "a str")?;
    let activation = name.map(|name| name.parse()).transpose()?;
    match (activation, scalar::<[f32; 2]>("situ_betas", betas, "a pair of floats")?) {
        (_, None) => Ok(activation),
        (Some(Activation::Situ { .. }), Some([gate_beta, up_beta])) => {
            Ok(Some(Activation::Situ { gate_beta, up_beta }))
        }
        _ => Err(Failure::invalid("situ_betas", "None unless the activation is 'situ'", "a pair")),
    }
}
