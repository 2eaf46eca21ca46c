//! Patterns that pick a model's layers by name.

use std::fmt;
use std::str::FromStr;

use regex_lite::Regex;

use crate::error::quoted;

const MOST_BYTES: usize = 4096;

/// Picks modules by their dotted names.
///
/// Plain text matches whole parts of a name, anywhere in it, with `*` for any text and `?` for any
/// character: `mlp`, `layers.0` and `*_proj` all pick `model.layers.0.mlp.up_proj`. After `re:`
/// comes a regular expression, which must match at the start of the name.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    regex: Regex,
}

impl Pattern {
    /// Whether it picks this module.
    pub fn matches(&self, module: &str) -> bool {
        self.regex.is_match(module)
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.len() > MOST_BYTES {
            return Err(format!("a pattern of {} bytes, not 1 to {MOST_BYTES}", text.len()));
        }
        let source = match text.strip_prefix("re:") {
            Some(expression) => format!("^(?:{expression})"),
            None => {
                let escaped = regex_lite::escape(text.strip_suffix('.').unwrap_or(text));
                format!(r"(^|\.){}($|\.)", escaped.replace(r"\*", ".*").replace(r"\?", "."))
            }
        };
        let regex = Regex::new(&source).map_err(|error| format!("{} ({error})", quoted(text)))?;
        Ok(Self { text: text.into(), regex })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}
