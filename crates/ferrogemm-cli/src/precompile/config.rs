//! Reads a Hugging Face `config.json`.

use std::path::Path;

use ferrogemm_checkpoint::json;
use serde_json::Value;

use super::layer::LARGEST_SIZE;
use crate::Result;

pub struct Config(json::Object);

/// Reads the file, or the `config.json` in a folder.
pub fn read(path: &Path) -> Result<Config> {
    let file = if path.is_dir() { path.join("config.json") } else { path.into() };
    Ok(Config(json::read(&file, json::CONFIG_MEBIBYTES)?))
}

impl Config {
    pub fn get(&self, name: &str) -> Option<&Value> {
        json::model_field(&self.0, name)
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
        let advice = "For a model of another kind, give its weights' shapes";
        Ok(self
            .optional(names)?
            .ok_or_else(|| format!("{} is missing or zero. {advice}", names[0]))?)
    }
}
