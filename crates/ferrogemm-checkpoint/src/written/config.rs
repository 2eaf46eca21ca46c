//! The `quantization_config` of each layout.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use ferrogemm::{DType, Format};
use serde_json::{Value, json};

use super::targets::Others;
use super::{Layout, Method, Weight, experts_of};
use crate::json::Object;

/// A head that shares the embedding's table is not in the files, yet loaders must skip it.
const TIED_HEADS: [&str; 3] = ["lm_head", "predictions.decoder", "proj_out"];

impl Layout {
    /// `kept` has the modules that stay unquantized.
    pub fn quantization_config<'a>(&self, kept: impl IntoIterator<Item = &'a str>) -> Value {
        let is_free = |head: &&str| !self.weights.values().any(|w| w.module().ends_with(head));
        let kept =
            BTreeSet::from_iter(kept.into_iter().chain(TIED_HEADS.into_iter().filter(is_free)));
        let (method, block) = match self.method {
            Method::Fp8 => ("fp8", Format::FP8_BLOCK.block()),
            Method::Mxfp8 => ("mxfp8", Format::MXFP8.block()),
            Method::Mxfp4 => {
                return json!({"quant_method": "mxfp4", "modules_to_not_convert": kept});
            }
            Method::CompressedTensors => return self.compressed_tensors(&kept),
        };
        let mut config = json!({
            "quant_method": method,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": block,
            "modules_to_not_convert": kept,
        });
        // transformers rounds every scale to a power of two where it finds this.
        let has_only_e8m0 = !self.weights.is_empty() && self.weights.values().all(Weight::has_e8m0);
        if self.method == Method::Fp8 && has_only_e8m0 {
            config["scale_fmt"] = "ue8m0".into();
        }
        config
    }

    fn compressed_tensors(&self, kept: &BTreeSet<&str>) -> Value {
        let mut groups = Vec::<(Value, Vec<&Weight>)>::new();
        for weight in self.weights.values() {
            let scheme = scheme(weight);
            match groups.iter_mut().find(|group| group.0 == scheme) {
                Some(group) => group.1.push(weight),
                None => groups.push((scheme, vec![weight])),
            }
        }
        // transformers takes the first group for the experts.
        groups.sort_by_cached_key(|(_, members)| {
            Reverse((members.iter().filter(|weight| weight.is_expert()).count(), members.len()))
        });
        let mut named = Object::new();
        for (index, (scheme, members)) in groups.iter().enumerate() {
            let mut group = scheme.clone();
            group["targets"] = if index == 0 {
                json!(["Linear"])
            } else {
                let others = groups.iter().filter(|other| other.0 != *scheme);
                let others = others.flat_map(|other| &other.1).map(|weight| weight.module());
                let others = Others::new(others.chain(kept.iter().copied()));
                json!(BTreeSet::from_iter(members.iter().map(|w| others.target(w.module()))))
            };
            named.insert(format!("group_{index}"), group);
        }
        let modules = || self.weights.values().map(Weight::module);
        let quantized = Others::new(modules().chain(modules().filter_map(experts_of)));
        let format = &groups[0].0["format"];
        let is_uniform = groups.iter().all(|group| group.0["format"] == *format);
        json!({
            "quant_method": "compressed-tensors",
            "format": if is_uniform { format.clone() } else { "mixed-precision".into() },
            "quantization_status": "compressed",
            "config_groups": named,
            "ignore": BTreeSet::from_iter(kept.iter().map(|module| quantized.ignore(module))),
        })
    }
}

/// A config group, but for its targets. Four-bit weights take 16-bit activations.
fn scheme(weight: &Weight) -> Value {
    let (format, block @ [_, across]) = (weight.format, weight.format.block());
    let (name, kind, bits) = match format.element() {
        DType::I4x2 => ("pack-quantized", "int", 4),
        _ if format == Format::NVFP4 => ("nvfp4-pack-quantized", "float", 4),
        _ if format == Format::MXFP4 => ("mxfp4-pack-quantized", "float", 4),
        _ if format == Format::MXFP8 => ("mxfp8-quantized", "float", 8),
        _ => ("float-quantized", "float", 8),
    };
    let arguments = |mut fields: Value, is_dynamic: bool| {
        fields["type"] = kind.into();
        fields["num_bits"] = bits.into();
        fields["symmetric"] = (!format.has_zero_points()).into();
        fields["dynamic"] = is_dynamic.into();
        match format.scale() {
            DType::E8M0 => fields["scale_dtype"] = "torch.uint8".into(),
            DType::E4M3 => fields["scale_dtype"] = "torch.float8_e4m3fn".into(),
            _ => {}
        }
        fields
    };
    let groups = json!({"strategy": "group", "group_size": across});
    let (weights, activations) = match format.scale() {
        _ if across == Format::WHOLE => {
            (json!({"strategy": "channel"}), json!({"strategy": "token"}))
        }
        DType::F32 => (json!({"strategy": "block", "block_structure": block}), groups),
        DType::E4M3 => (json!({"strategy": "tensor_group", "group_size": across}), Value::Null),
        _ => (groups.clone(), groups),
    };
    // compressed-tensors cannot quantize activations in partial groups.
    let fits = across == Format::WHOLE || weight.matrix()[1].is_multiple_of(across);
    json!({
        "format": name,
        "weights": arguments(weights, false),
        "input_activations": (weight.is_fp8() && fits).then(|| arguments(activations, true)),
    })
}
