//! Reads a Hugging Face `config.json`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};

use super::layer::LARGEST_SIZE;
use crate::Result;

/// Lists of unquantized modules can take up a megabyte. The parser bounds nesting, at 128 levels.
const MOST_BYTES: u64 = 16 << 20;
/// Where models with several parts describe their language model.
const TEXT_SECTIONS: [&str; 3] = ["text_config", "llm_config", "language_config"];
const NOT_FINITE: [&str; 3] = ["-Infinity", "Infinity", "NaN"];

pub struct Config(Map<String, Value>);

/// Reads the file, or the `config.json` in a folder.
pub fn read(path: &Path) -> Result<Config> {
    let file = File::open(if path.is_dir() { path.join("config.json") } else { path.into() })?;
    let mut bytes = Vec::new();
    if file.take(MOST_BYTES + 1).read_to_end(&mut bytes)? as u64 > MOST_BYTES {
        return Err(format!("larger than {} MiB, so not a config.json", MOST_BYTES >> 20).into());
    }
    Config::parse(&decode(&bytes))
}

/// Windows writes byte-order marks and UTF-16. Only ASCII matters here, so other text may be lost.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        // Python writes these words, which JSON lacks. No string that matters here contains them.
        let text = NOT_FINITE.iter().fold(text.to_owned(), |text, word| text.replace(word, "-1"));
        match serde_json::from_str(&text) {
            Ok(Value::Object(fields)) => Ok(Self(fields)),
            Ok(_) => Err("expected a JSON object".into()),
            Err(error) => Err(format!("not valid JSON: {error}").into()),
        }
    }

    /// A field that is not null, from the language model's section or else the top level.
    pub fn get(&self, name: &str) -> Option<&Value> {
        let sections = TEXT_SECTIONS.iter().filter_map(|section| self.0.get(*section)?.as_object());
        sections
            .chain([&self.0])
            .find_map(|fields| fields.get(name).filter(|value| !value.is_null()))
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
