//! Refuses tensors that should have been part of a weight, and were not.

use std::collections::BTreeMap;

use super::{before, module_of};
use crate::error::quoted;
use crate::scheme::{Packing, Scheme};
use crate::{Entry, Result};

/// Ends that follow a weight's name. The first ones change its numbers wherever they appear.
const FACTORS: [&str; 4] = ["_scale_inv", "_scale_2", "_global_scale", "_scale"];
const NOTES: [&str; 3] = ["_zero_point", "_shape", "_g_idx"];
/// GPTQ's and AWQ's, which follow a module's name.
const OF_QWEIGHT: [&str; 3] = ["scales", "qzeros", "g_idx"];
/// ModelOpt's AWQ and SVDQuant leave part of a layer in these.
const UNSUPPORTED: [&str; 3] = ["pre_quant_scale", "svdquant_lora_a", "svdquant_lora_b"];

/// The weight that a tensor of this name describes, and the end that says how.
pub(super) fn owner(name: &str) -> Option<(&str, &'static str)> {
    FACTORS.into_iter().chain(NOTES).find_map(|end| {
        let weight = name.strip_suffix(end)?;
        let is_stack = weight.contains("experts.") && weight.ends_with("_proj");
        (module_of(weight).is_some() || is_stack).then_some((weight, end))
    })
}

pub(super) fn check(
    entries: &BTreeMap<String, Entry>,
    scheme: &Scheme,
    is_strict: bool,
) -> Result<()> {
    let has_four_bits = entries.values().any(Entry::is_four_bit);
    for entry in entries.values().filter(|entry| entry.format().is_none()) {
        let (name, stored) = (entry.name(), &entry.stored);
        let is_wide = |weight: &Entry| weight.stored.dtype.is_wide_float();
        if let Some(weight) = name.strip_suffix("_scale_inv").filter(|w| w.ends_with("weight"))
            && entries.get(weight).is_none_or(is_wide)
        {
            return Err(stored.error(format!("there is no FP8 {} to scale", quoted(weight))));
        } else if (is_strict || has_four_bits) && UNSUPPORTED.iter().any(|end| name.ends_with(end))
        {
            return Err(stored.error("weights that need this tensor too cannot be read"));
        } else if is_strict && !scheme.is_table(name) && is_stray(entry, entries, scheme) {
            return Err(stored.error("it belongs to no quantized weight"));
        }
    }
    Ok(())
}

fn is_stray(entry: &Entry, entries: &BTreeMap<String, Entry>, scheme: &Scheme) -> bool {
    let name = entry.name();
    if let Some((weight, end)) = owner(name) {
        // compressed-tensors keeps scales beside weights that it has not rounded yet, and zeros
        // beside FP8 ones.
        let is_spoilt = |weight: &Entry| {
            weight.is_four_bit() || (weight.format().is_some() && FACTORS.contains(&end))
        };
        return entries.get(weight).is_none_or(is_spoilt);
    }
    // Models have parameters named `scale` too, but none that is a matrix of single bytes.
    let is_exponents = entry.stored.dtype.is_exponent() && entry.shape().len() >= 2;
    let is_lone_expert = |module: &str| {
        module.contains("experts.") && !entries.contains_key(&format!("{module}weight"))
    };
    let is_of_expert =
        entry.shape().len() >= 2 && before(name, "scale").is_some_and(is_lone_expert);
    let is_of_qweight = matches!(scheme.packing, Some(Packing::Awq | Packing::Gptq { .. }))
        && OF_QWEIGHT.iter().any(|last| before(name, last).is_some());
    is_of_qweight
        || is_of_expert
        || (is_exponents && (name.ends_with("scale") || name.ends_with("scales")))
}
