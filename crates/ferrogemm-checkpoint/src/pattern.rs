//! Patterns that pick a model's layers by name.

use std::fmt;
use std::str::FromStr;

use regex::Regex;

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
    /// None for a plain name, of which a skip list may have thousands.
    regex: Option<Regex>,
}

impl Pattern {
    /// Whether it picks this module.
    pub fn matches(&self, module: &str) -> bool {
        if let Some(regex) = &self.regex {
            return regex.is_match(module);
        }
        let name = undotted(&self.text);
        let mut starts = [0].into_iter().chain(module.match_indices('.').map(|(dot, _)| dot + 1));
        let is_whole = |rest: &str| rest.is_empty() || rest.starts_with('.');
        module.contains(name)
            && starts.any(|at| module[at..].strip_prefix(name).is_some_and(is_whole))
    }
}

fn undotted(text: &str) -> &str {
    text.strip_suffix('.').unwrap_or(text)
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() || text.len() > MOST_BYTES {
            return Err(format!("a pattern of {} bytes, not 1 to {MOST_BYTES}", text.len()));
        }
        let source = match text.strip_prefix("re:") {
            Some(expression) => format!("^(?:{expression})"),
            None if !text.contains(['*', '?']) => {
                return Ok(Self { text: text.into(), regex: None });
            }
            None => {
                let escaped = regex::escape(undotted(text));
                format!(r"(^|\.){}($|\.)", escaped.replace(r"\*", ".*").replace(r"\?", "."))
            }
        };
        let regex = Regex::new(&source).map_err(|error| {
            // The lines before the last repeat the expression.
            let report = error.to_string();
            let reason = report.lines().last().unwrap_or_default().trim_start_matches("error: ");
            format!("{} ({reason})", quoted(text))
        })?;
        Ok(Self { text: text.into(), regex: Some(regex) })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}
