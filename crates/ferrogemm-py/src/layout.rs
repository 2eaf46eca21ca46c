//! How quantized weights are stored.

use ferrogemm_checkpoint::written::{Layout, Part, Slot, Weight};
use pyo3::prelude::*;

use crate::call::Object;
use crate::error::{Result, catch_panic};
use crate::format::Format;

/// What a tensor holds, its name, its dtype and its shape.
type Description = (&'static str, String, &'static str, Vec<usize>);
/// How many stored scales along K stand for one of a weight's own, and the weight's tensors.
type Tensors = (usize, Vec<Description>);

/// For weights with these names, formats and shapes: their tensors, and a `quantization_config`.
#[pyfunction]
#[pyo3(signature = (weights, kept, /))]
pub fn stored_layout(
    weights: Vec<(String, Object<'_>, Vec<usize>)>,
    kept: Vec<String>,
) -> Result<(Vec<Tensors>, String)> {
    let weights = weights.into_iter().map(|(name, format, shape)| {
        Ok(Weight { name, format: Format::read("weights", &format)?, shape })
    });
    let weights = weights.collect::<Result<Vec<_>>>()?;
    catch_panic(|| {
        let layout = Layout::new(weights.clone()).map_err(ferrogemm::Error::Unsupported)?;
        let tensors = weights.iter().map(|weight| {
            let slots = layout.slots(&weight.name).into_iter().map(describe);
            (layout.repeats(&weight.name, weight.format), slots.collect())
        });
        let config = layout.quantization_config(kept.iter().map(String::as_str));
        Ok((tensors.collect(), config.to_string()))
    })
}

fn describe(slot: Slot) -> Description {
    let dtype = slot.dtype();
    let part = match slot.part {
        Part::Values => "values",
        Part::Scales => "scales",
        Part::ZeroPoints => "zero_points",
        Part::GlobalScale => "global_scale",
        Part::Shape => "shape",
    };
    (part, slot.name, dtype, slot.shape)
}
