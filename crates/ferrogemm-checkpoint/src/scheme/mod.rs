//! What `quantization_config` says, in the dialects of several tools.

mod declared;
mod fields;

use std::path::Path;

pub use declared::declared_formats;
use fields::{Checked, block, expect, expect_word, is_among, members, size, strings};
use serde_json::Value;

use crate::Result;
use crate::checkpoint::CONFIG_FILE;
use crate::error::At;
use crate::json::{self, Object};

/// The second is what older releases of compressed-tensors wrote.
pub(crate) const FIELDS: [&str; 2] = ["quantization_config", "compression_config"];
/// ModelOpt may state its scheme only here, under this field.
const MODELOPT_FILE: &str = "hf_quant_config.json";
const MODELOPT_FIELD: &str = "quantization";
const SKIP_LISTS: [&str; 4] =
    ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"];
const METHODS: [&str; 8] =
    ["fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "modelopt", "compressed-tensors", "gptq", "awq"];
/// Besides those that start with `FP8`. The rest need more than values and scales, or are INT8.
const MODELOPT_ALGORITHMS: [&str; 6] =
    ["MXFP8", "MXFP4", "NVFP4", "W4A16_MXFP4", "W4A16_NVFP4", "W4A8_MXFP4_FP8"];
const KEY_VALUE_HEADS: [&str; 2] = ["num_key_value_heads", "swa_num_key_value_heads"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Scheme {
    pub is_declared: bool,
    /// The rows and columns of FP8 under one scale, for each size that the config names.
    pub blocks: Vec<[usize; 2]>,
    /// The columns of INT4 under one scale, likewise.
    pub groups: Vec<usize>,
    /// How a tensor named `qweight` is packed.
    pub packing: Option<Packing>,
    /// Whether all INT4 weights of compressed-tensors have them.
    pub has_zero_points: bool,
    /// In how many parts a fused attention projection may have been quantized.
    pub attention_parts: Vec<usize>,
    /// Names or patterns of modules that are to stay unquantized.
    pub skipped: Vec<String>,
    /// Ends of the names of FP8 embedding tables, which keep a layout of their own.
    pub tables: Vec<String>,
}

/// Whose way INT4 codes are put into words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    CompressedTensors,
    /// Its first version stores each zero point less one.
    Gptq {
        is_less_one: bool,
    },
    Awq,
}

impl Scheme {
    /// `config` is the folder's, if it has one.
    pub fn of(folder: &Path, config: Option<&Object>) -> Result<Self> {
        let field = |name: &str| json::model_field(config?, name);
        let own_file = &folder.join(MODELOPT_FILE);
        let scheme = if let Some(fields) = FIELDS.into_iter().find_map(field) {
            let scheme = Self::read(fields).map_err(|problem| format!("{}: {problem}", FIELDS[0]));
            scheme.at(&folder.join(CONFIG_FILE))?
        } else if own_file.is_file() {
            let fields = json::read(own_file, json::CONFIG_MEBIBYTES).at(own_file)?.into();
            let fields = unwrapped(&fields);
            // The file is there too when only the KV cache is quantized.
            let has_scheme = !fields["quant_algo"].is_null();
            has_scheme.then(|| Self::read(fields)).transpose().at(own_file)?.unwrap_or_default()
        } else {
            Self::default()
        };
        let attention_parts = KEY_VALUE_HEADS.into_iter().filter_map(field).filter_map(size);
        Ok(Self { attention_parts: attention_parts.collect(), ..scheme })
    }

    pub fn is_table(&self, tensor: &str) -> bool {
        self.tables.iter().any(|table| tensor.contains(&**table))
    }

    fn read(fields: &Value) -> Checked<Self> {
        let fields = unwrapped(fields);
        let blocks = Vec::from_iter(block(fields, "weight_block_size")?);
        let mut scheme = Self { is_declared: true, blocks, ..Self::default() };
        let method = fields["quant_method"].as_str().unwrap_or_default().to_ascii_lowercase();
        match &*method {
            "fp8" | "fbgemm_fp8" | "mxfp8" => expect_word(
                fields,
                "fmt",
                &["e4m3", "e4m3fn", "float8_e4m3fn", "e5m2", "float8_e5m2"],
            )?,
            "mxfp4" => {}
            "modelopt" => check_modelopt(fields)?,
            "" if !fields["quant_algo"].is_null() => check_modelopt(fields)?,
            "compressed-tensors" => scheme.read_compressed_tensors(fields)?,
            "gptq" => scheme.read_gptq(fields)?,
            "awq" => scheme.read_awq(fields)?,
            _ => expect(fields, "quant_method", &METHODS.join(", "), |_| false)?,
        }
        expect_word(fields, "activation_scheme", &["dynamic", "static"])?;
        let lists = SKIP_LISTS.iter().map(|name| strings(fields, name));
        let skipped = lists.collect::<Checked<Vec<_>>>()?.concat();
        scheme.groups.sort_unstable();
        scheme.groups.dedup();
        Ok(Self { skipped, tables: strings(fields, "modules_to_convert")?, ..scheme })
    }

    fn read_compressed_tensors(&mut self, fields: &Value) -> Checked {
        // Rotated or sparse weights mean nothing without their tool.
        let is_empty = |extra: &Value| extra.as_object().is_none_or(Object::is_empty);
        expect(fields, "transform_config", "weights that are not rotated", is_empty)?;
        expect(fields, "sparsity_config", "weights that are stored densely", |sparsity| {
            is_empty(sparsity) || sparsity["format"] == "dense"
        })?;
        expect(fields, "config_groups", "quantized weights", Value::is_object)?;
        let mut is_symmetric = false;
        for group in members(&fields["config_groups"]).filter(|group| !group["weights"].is_null()) {
            let weights = &group["weights"];
            expect(weights, "type", "float, int", |kind| kind == "float" || kind == "int")?;
            if weights["type"] == "int" {
                let has_format = if group["format"].is_null() { fields } else { group };
                self.read_int4(weights, "num_bits")?;
                expect_word(has_format, "format", &["pack-quantized", "mixed-precision"])?;
                expect(weights, "actorder", "activations in their own order", |order| {
                    order != true && !is_among(order, &["group", "dynamic"])
                })?;
                is_symmetric |= weights["symmetric"] != false;
                self.has_zero_points = !is_symmetric;
                continue;
            }
            expect(weights, "num_bits", "floats of 4 or 8 bits", |bits| {
                matches!(size(bits), Some(4 | 8))
            })?;
            expect(weights, "symmetric", "symmetric floats", |symmetric| symmetric != false)?;
            if size(&weights["num_bits"]) == Some(8) {
                self.blocks.extend(block(weights, "block_structure")?);
                self.blocks.extend(size(&weights["group_size"]).map(|size| [1, size]));
            }
        }
        Ok(())
    }

    fn read_gptq(&mut self, fields: &Value) -> Checked {
        let names = ["checkpoint_format", "format"];
        names.iter().try_for_each(|name| expect_word(fields, name, &["gptq", "gptq_v2"]))?;
        expect(fields, "is_marlin_format", "GPTQ's own layout", |is_marlin| is_marlin != true)?;
        let version = names.iter().map(|name| &fields[name]).find(|version| !version.is_null());
        let is_less_one = !version.is_some_and(|version| is_among(version, &["gptq_v2"]));
        self.packing = Some(Packing::Gptq { is_less_one });
        self.read_int4(fields, "bits")?;
        // Neither a single group nor groups that were fixed beforehand show the order.
        let hides_order = fields["group_size"] == -1 || fields["static_groups"] == true;
        expect(fields, "desc_act", "activations in their own order", |is_reordered| {
            is_reordered != true || hides_order
        })
    }

    fn read_awq(&mut self, fields: &Value) -> Checked {
        let names = ["version", "checkpoint_format", "format"];
        names.iter().try_for_each(|name| expect_word(fields, name, &["gemm"]))?;
        expect(fields, "backend", "AutoAWQ's layout", |backend| backend != "llm-awq")?;
        self.packing = Some(Packing::Awq);
        self.read_int4(fields, "bits")
    }

    fn read_int4(&mut self, fields: &Value, bits: &str) -> Checked {
        expect(fields, "rotation", "weights that are not rotated", Value::is_null)?;
        // GPTQModel lists the layers that differ from the rest under `dynamic`.
        for layers in [fields].into_iter().chain(members(&fields["dynamic"])) {
            expect(layers, bits, "integers of 4 bits", |bits| {
                bits.is_null() || size(bits) == Some(4)
            })?;
            expect(layers, "group_size", "groups of a multiple of 32", |group| {
                size(group).is_none_or(|size| size.is_multiple_of(32))
            })?;
            self.groups.extend(size(&layers["group_size"]));
        }
        Ok(())
    }
}

/// The scheme inside ModelOpt's own file, which some configs copy whole.
fn unwrapped(fields: &Value) -> &Value {
    let has_method =
        is_among(&fields["quant_method"], &METHODS) && fields["quant_method"] != "modelopt";
    fields.get(MODELOPT_FIELD).filter(|inner| inner.is_object() && !has_method).unwrap_or(fields)
}

fn check_modelopt(fields: &Value) -> Checked {
    let known = format!("FP8, {}", MODELOPT_ALGORITHMS.join(", "));
    let check = |layer| {
        expect(layer, "quant_algo", &known, |algorithm| {
            algorithm.as_str().is_some_and(|name| name.starts_with("FP8"))
                || is_among(algorithm, &MODELOPT_ALGORITHMS)
        })
    };
    match fields["quant_algo"] == "MIXED_PRECISION" {
        true => members(&fields["quantized_layers"]).try_for_each(check),
        false => check(fields),
    }
}

/// Whether this text of a `quantization_config`, or of ModelOpt's own file, describes weights
/// that can be read.
pub fn is_known_scheme(text: &str) -> bool {
    json::parse(text).and_then(|fields| Scheme::read(&fields.into())).is_ok()
}
