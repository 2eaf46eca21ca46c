//! Reads a Hugging Face `config.json`.

use std::path::Path;

use ferrogemm::DType;
use ferrogemm_checkpoint::json;
use serde_json::Value;

use super::layer::LARGEST_SIZE;
use crate::Result;

/// What to do about a config that does not tell its model's layers.
pub const ADVICE: &str = "Give the folder that holds the model's tensors, or its weights' shapes";

const MOST_KINDS_OF_LAYER: usize = 64;

#[derive(Default)]
pub struct Config(pub json::Object);

impl Config {
    pub fn read(file: &Path) -> Result<Self> {
        Ok(Self(json::read(file, json::CONFIG_MEBIBYTES)?))
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        json::model_field(&self.0, name)
    }

    /// The config of the usual layer, and then that of each other kind under `per_layer_config`.
    pub fn of_each_layer(&self) -> Result<Vec<Self>> {
        let mut usual = self.0.clone();
        for name in json::TEXT_SECTIONS.iter().rev() {
            if let Some(Value::Object(section)) = usual.remove(*name) {
                usual.extend(section.into_iter().filter(|(_, value)| !value.is_null()));
            }
        }
        usual.remove("quantization_config");
        let layers = self.get("per_layer_config").and_then(Value::as_object).into_iter().flatten();
        let mut kinds = vec![json::Object::new()];
        for own in layers.filter_map(|(_, own)| own.as_object()) {
            kinds.extend((!kinds.contains(own)).then(|| own.clone()));
            if kinds.len() > MOST_KINDS_OF_LAYER {
                return Err(format!(
                    "per_layer_config has over {MOST_KINDS_OF_LAYER} kinds of layer"
                )
                .into());
            }
        }
        Ok(kinds
            .into_iter()
            .map(|own| Self(usual.clone().into_iter().chain(own).collect()))
            .collect())
    }

    /// The first of a text's spellings that is present.
    pub fn text(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name)?.as_str())
    }

    /// Whether any of these switches is on.
    pub fn has_set(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get(name) == Some(&Value::Bool(true)))
    }

    /// That of the language model, which is the same inside a multimodal model as outside.
    pub fn model_type(&self) -> Option<&str> {
        self.text(&["model_type"]).map(|name| name.strip_suffix("_text").unwrap_or(name))
    }

    /// Whether the model has one of these types, which spaces separate.
    pub fn is(&self, types: &str) -> bool {
        self.model_type().is_some_and(|name| types.split_whitespace().any(|known| known == name))
    }

    /// The type that the model computes in, if it says.
    pub fn float(&self) -> Option<DType> {
        self.text(&["dtype", "torch_dtype"]).and_then(float_named)
    }

    /// The first of a size's spellings that is present and not zero.
    pub fn optional(&self, names: &[&str]) -> Result<Option<usize>> {
        for (name, value) in names.iter().filter_map(|name| Some((name, self.get(name)?))) {
            let is_size =
                |size: &f64| size.fract() == 0.0 && (0.0..=LARGEST_SIZE as f64).contains(size);
            let size = value.as_f64().filter(is_size).ok_or_else(|| {
                format!(
                    "{name}: expected a whole number up to {LARGEST_SIZE}, got {:.40}",
                    value.to_string()
                )
            })?;
            if size > 0.0 {
                return Ok(Some(size as usize));
            }
        }
        Ok(None)
    }

    pub fn size(&self, names: &[&str]) -> Result<usize> {
        Ok(self
            .optional(names)?
            .ok_or_else(|| format!("{} is missing or zero. {ADVICE}", names[0]))?)
    }
}

/// By torch's name for it.
pub fn float_named(name: &str) -> Option<DType> {
    match name {
        "bfloat16" => Some(DType::BF16),
        "float16" => Some(DType::F16),
        "float32" => Some(DType::F32),
        _ => None,
    }
}
