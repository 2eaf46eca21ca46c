//! The formats that a scheme promises, for a model whose tensors are not at hand.

use std::path::Path;

use ferrogemm::{DType, Format};
use serde_json::Value;

use super::fields::{block, is_among, members, size};
use super::{FIELDS, MODELOPT_FILE, Scheme, unwrapped};
use crate::Result;
use crate::error::At;
use crate::json::{self, Object};

const WHOLE: usize = Format::WHOLE;

/// What [`Entry::format`](crate::Entry::format) would give for the quantized weights of the model
/// in `folder`, whose 16-bit type is `float`. An unknown scheme is an error.
pub fn declared_formats(folder: &Path, config: &Object, float: DType) -> Result<Vec<Format>> {
    if !Scheme::of(folder, Some(config))?.is_declared {
        return Ok(Vec::new());
    }
    let own_file = &folder.join(MODELOPT_FILE);
    let fields = match FIELDS.iter().find_map(|name| json::model_field(config, name)) {
        Some(fields) => fields.clone(),
        None => json::read(own_file, json::CONFIG_MEBIBYTES).at(own_file)?.into(),
    };
    let mut formats = Vec::new();
    for format in of_scheme(unwrapped(&fields), float) {
        let format = format.at(folder)?;
        formats.extend((!formats.contains(&format)).then_some(format));
    }
    Ok(formats)
}

fn of_scheme(fields: &Value, float: DType) -> Vec<ferrogemm::Result<Format>> {
    let stated_block = block(fields, "weight_block_size").ok().flatten();
    let is_e5m2 = is_among(&fields["fmt"], &["e5m2", "float8_e5m2"]);
    let element = if is_e5m2 { DType::E5M2 } else { DType::E4M3 };
    let method = fields["quant_method"].as_str().unwrap_or_default().to_ascii_lowercase();
    let mut formats = match &*method {
        "fp8" => vec![fp8(element, stated_block.unwrap_or([WHOLE; 2]))],
        "fbgemm_fp8" => vec![fp8(element, [1, WHOLE])],
        "mxfp8" => vec![fp8(element, Format::MXFP8.block())],
        "mxfp4" => vec![Ok(Format::MXFP4)],
        "compressed-tensors" => members(&fields["config_groups"])
            .map(|group| &group["weights"])
            .filter(|weights| !weights.is_null())
            .map(|weights| of_compressed_tensors(weights, float))
            .collect(),
        // Their writers keep scales in FP16 or in the model's type, and always store zero points.
        "gptq" | "awq" => {
            let stated = members(&fields["dynamic"]).filter(|own| !own["group_size"].is_null());
            let layers = [fields].into_iter().chain(stated);
            layers.flat_map(|own| [DType::F16, float].map(|scale| int4(own, scale, true))).collect()
        }
        _ => Vec::new(),
    };
    let layers = [fields].into_iter().chain(members(&fields["quantized_layers"]));
    formats.extend(layers.filter_map(|layer| of_modelopt(layer["quant_algo"].as_str()?)));
    formats
}

fn of_compressed_tensors(weights: &Value, float: DType) -> ferrogemm::Result<Format> {
    let group = size(&weights["group_size"]);
    match (weights["type"] == "int", weights["num_bits"] == 4) {
        (true, _) => int4(weights, float, weights["symmetric"] == false),
        (_, true) if group == Some(Format::NVFP4.block()[1]) => Ok(Format::NVFP4),
        (_, true) => Ok(Format::MXFP4),
        _ => {
            let rows = if weights["strategy"] == "tensor" { WHOLE } else { 1 };
            let stated = block(weights, "block_structure").ok().flatten();
            fp8(DType::E4M3, stated.unwrap_or([rows, group.unwrap_or(WHOLE)]))
        }
    }
}

fn of_modelopt(algorithm: &str) -> Option<ferrogemm::Result<Format>> {
    Some(match algorithm.to_ascii_uppercase() {
        name if name.contains("NVFP4") => Ok(Format::NVFP4),
        name if name.contains("MXFP4") => Ok(Format::MXFP4),
        name if name == "MXFP8" => fp8(DType::E4M3, Format::MXFP8.block()),
        name if name.starts_with("FP8_PER_CHANNEL") => Ok(Format::FP8_ROW),
        name if name.starts_with("FP8") => Ok(Format::FP8_BLOCK),
        _ => return None,
    })
}

/// Scales are repeated down to a block that kernels take.
fn fp8(element: DType, stored: [usize; 2]) -> ferrogemm::Result<Format> {
    let large = Format::FP8_BLOCK.block()[1];
    let block = match stored.map(|side| side == WHOLE || side.is_multiple_of(large)) {
        _ if stored == [1, WHOLE] => stored,
        [true, true] => [large; 2],
        [false, true] => [1, large],
        [_, false] => Format::MXFP8.block(),
    };
    Format::new(element, DType::F32, block)
}

fn int4(fields: &Value, scale: DType, has_zero_points: bool) -> ferrogemm::Result<Format> {
    let largest = Format::INT4.block()[1];
    let group = size(&fields["group_size"]).map_or(largest, |size| 1 << size.trailing_zeros());
    let format = Format::new(DType::I4x2, scale, [1, group.min(largest)])?;
    if has_zero_points { format.with_zero_points() } else { Ok(format) }
}
