//! What `quantization_config` says, in the dialects of several tools.

use serde_json::Value;

use crate::json::{self, Object};

/// The second is what older releases of compressed-tensors wrote.
pub(crate) const FIELDS: [&str; 2] = ["quantization_config", "compression_config"];
const SKIP_LISTS: [&str; 4] =
    ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"];
const LARGEST_BLOCK: f64 = (1 << 20) as f64;

#[derive(Clone, Debug, Default)]
pub(crate) struct Scheme {
    /// The rows and columns under one scale, for each size that the config names.
    pub blocks: Vec<[usize; 2]>,
    /// Names or patterns of modules that are to stay unquantized.
    pub skipped: Vec<String>,
    /// Ends of the names of FP8 embedding tables, which keep a layout of their own.
    pub tables: Vec<String>,
}

impl Scheme {
    pub fn of(config: &Object) -> Result<Self, String> {
        let Some(fields) = FIELDS.iter().find_map(|name| json::model_field(config, name)) else {
            return Ok(Self::default());
        };
        Self::read(fields).map_err(|problem| format!("{}: {problem}", FIELDS[0]))
    }

    fn read(fields: &Value) -> Result<Self, String> {
        let mut blocks = Vec::from_iter(block(fields, "weight_block_size")?);
        let method = fields["quant_method"].as_str().unwrap_or_default().to_ascii_lowercase();
        match &*method {
            "fp8" | "fbgemm_fp8" | "mxfp8" => {
                expect(fields, "fmt", |fmt| fmt.is_null() || fmt == "e4m3")?
            }
            "modelopt" => expect(fields, "quant_algo", |algorithm| {
                algorithm.as_str().is_some_and(|name| name.starts_with("FP8") || name == "MXFP8")
            })?,
            "compressed-tensors" => {
                // Rotated or sparse weights mean nothing without their tool.
                for name in ["transform_config", "sparsity_config"] {
                    expect(fields, name, |extra| extra.as_object().is_none_or(Object::is_empty))?;
                }
                expect(fields, "config_groups", Value::is_object)?;
                let groups = fields["config_groups"].as_object().into_iter().flatten();
                for weights in groups.map(|(_, group)| &group["weights"]).filter(|w| !w.is_null()) {
                    expect(weights, "type", |kind| kind == "float")?;
                    expect(weights, "num_bits", |bits| bits == 8)?;
                    expect(weights, "symmetric", |symmetric| symmetric != false)?;
                    blocks.extend(block(weights, "block_structure")?);
                    blocks.extend(size(&weights["group_size"]).map(|size| [1, size]));
                }
            }
            _ => expect(fields, "quant_method", |_| false)?,
        }
        expect(fields, "activation_scheme", |scheme| {
            let is = |name| scheme.as_str().is_some_and(|scheme| scheme.eq_ignore_ascii_case(name));
            scheme.is_null() || is("dynamic") || is("static")
        })?;
        let lists = SKIP_LISTS.iter().map(|name| strings(fields, name));
        let skipped = lists.collect::<Result<Vec<_>, _>>()?.concat();
        Ok(Self { blocks, skipped, tables: strings(fields, "modules_to_convert")? })
    }
}

/// Whether this text of a `quantization_config` describes weights that can be read.
pub fn is_known_scheme(text: &str) -> bool {
    json::parse(text).and_then(|fields| Scheme::read(&fields.into())).is_ok()
}

fn expect(fields: &Value, name: &str, is_known: impl Fn(&Value) -> bool) -> Result<(), String> {
    if is_known(&fields[name]) {
        return Ok(());
    }
    let found = fields[name].to_string();
    Err(format!("unknown scheme, with {name} {found:.40}. Only E4M3 weights can be read"))
}

fn size(value: &Value) -> Option<usize> {
    let is_size = |size: &f64| size.fract() == 0.0 && (1.0..=LARGEST_BLOCK).contains(size);
    value.as_f64().filter(is_size).map(|size| size as usize)
}

fn block(fields: &Value, name: &str) -> Result<Option<[usize; 2]>, String> {
    match fields[name].as_array().map(|sizes| sizes.iter().map(size).collect::<Vec<_>>()).as_deref()
    {
        None if fields[name].is_null() => Ok(None),
        Some(&[Some(rows), Some(cols)]) => Ok(Some([rows, cols])),
        _ => Err(format!("{name}: expected two sizes, got {:.40}", fields[name].to_string())),
    }
}

fn strings(fields: &Value, name: &str) -> Result<Vec<String>, String> {
    if fields[name].is_null() {
        return Ok(Vec::new());
    }
    let list = fields[name].as_array();
    list.and_then(|list| list.iter().map(|item| item.as_str().map(String::from)).collect())
        .ok_or_else(|| format!("{name}: expected a list of strings"))
}
