//! `ferrogemm.sample`.

use ferrogemm::internals::Operation;
use ferrogemm::{Sampler, Tensor};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyInt};

use crate::arrays;
use crate::call::{Call, Gradients, Object};
use crate::error::{Failure, Result};
use crate::options::{Given, flag, scalar};

/// Returns a token for each row of `scores` [rows, vocabulary], in int64 or into `out`.
///
/// Scores are logits, or `probabilities`. Without a `state` the choice is greedy. `state` is int64
/// [rows, 2], a seed and a counter for each row, and the call adds one to each counter. The
/// `temperature` applies first, then `top_k`, `top_p` and `min_p`; each is a number or a tensor
/// [rows]. If `joint`, `top_p` is a share of the whole row and not of its top k.
#[pyfunction]
#[pyo3(signature = (
    scores, state=None, *, temperature=None, top_k=None, top_p=None, min_p=None, joint=None,
    probabilities=None, out=None, settings=None
))]
pub fn sample<'py>(
    scores: &Object<'py>,
    state: Option<&Object<'py>>,
    temperature: Option<&Object<'py>>,
    top_k: Option<&Object<'py>>,
    top_p: Option<&Object<'py>>,
    min_p: Option<&Object<'py>>,
    joint: Option<&Object<'py>>,
    probabilities: Option<&Object<'py>>,
    out: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(scores.py(), settings, Gradients::Ignore, |call| {
        let are_probabilities = flag("probabilities", probabilities)?.unwrap_or(false);
        let new = if are_probabilities { Sampler::probabilities } else { Sampler::logits };
        let has_filters = top_k.or(top_p).or(min_p).is_some();
        let sampler = new(call.tensor("scores", scores)?);
        let (temperature, temperatures) = number_or_vector(call, "temperature", temperature)?;
        let (top_k, top_ks) = number_or_vector::<i64>(call, "top_k", top_k)?;
        let (top_p, top_ps) = number_or_vector(call, "top_p", top_p)?;
        let (min_p, min_ps) = number_or_vector(call, "min_p", min_p)?;
        let sampler = sampler
            .given(temperature, Sampler::temperature)
            .given(temperatures, Sampler::temperature_by_row)
            .given(top_k.map(|k| k.max(0) as usize), Sampler::top_k)
            .given(top_ks, Sampler::top_k_by_row)
            .given(top_p, Sampler::top_p)
            .given(top_ps, Sampler::top_p_by_row)
            .given(min_p, Sampler::min_p)
            .given(min_ps, Sampler::min_p_by_row)
            .given(flag("joint", joint)?, Sampler::joint);
        let Some(state) = state else {
            // Whoever sets an option expects a draw, and must not get the best token unawares.
            if temperature.map_or(has_filters || temperatures.is_some(), |number| number != 0.0) {
                let expected = "a seed and a counter for each row, unless the temperature is 0";
                return Err(Failure::invalid("state", expected, "None"));
            }
            return call.run(&sampler, ["out"], out, None);
        };
        let tokens = match out {
            Some(out) => out.clone(),
            None => call.empty(&Operation::<1>::outputs(&sampler)?[0])?,
        };
        call.write(&sampler, [("out", &tokens), ("state", state)])?;
        Ok(tokens)
    })
}

/// At most one of the two.
fn number_or_vector<'a, 'py, Number: FromPyObjectOwned<'py>>(
    call: &'a Call<'py>,
    name: &'static str,
    object: Option<&'a Object<'py>>,
) -> Result<(Option<Number>, Option<Tensor<'a>>)> {
    let Some(given) = object else { return Ok((None, None)) };
    let is_number = given.is_instance_of::<PyInt>() || given.is_instance_of::<PyFloat>();
    if !is_number && arrays::is_array(given)? {
        return Ok((None, Some(call.tensor(name, given)?)));
    }
    let expected = if name == "top_k" { "an int or a tensor" } else { "a float or a tensor" };
    Ok((scalar(name, object, expected)?, None))
}
