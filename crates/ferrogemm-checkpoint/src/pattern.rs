//! Patterns that pick a model's layers by name.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use regex::{Regex, RegexSet, RegexSetBuilder};

use crate::error::quoted;

const MOST_BYTES: usize = 4096;
/// Of a skip list, besides its plain names.
const MOST_EXPRESSIONS: usize = 20_000;
const MOST_SET_BYTES: usize = 128 << 20;

/// Picks modules by their dotted names.
///
/// Plain text matches whole parts of a name, anywhere in it, with `*` for any text and `?` for any
/// character: `mlp`, `layers.0` and `*_proj` all pick `model.layers.0.mlp.up_proj`. After `re:`
/// comes a regular expression, which must match at the start of the name.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    /// None for a plain name.
    regex: Option<Regex>,
}

impl Pattern {
    /// Whether it picks this module.
    pub fn matches(&self, module: &str) -> bool {
        if let Some(regex) = &self.regex {
            return regex.is_match(module);
        }
        let name = undotted(&self.text);
        module.contains(name) && runs_of_parts(module).any(|run| run == name)
    }
}

fn undotted(text: &str) -> &str {
    text.strip_suffix('.').unwrap_or(text)
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let regex = expression(text)?.map(|source| Regex::new(&source)).transpose();
        let regex = regex.map_err(|error| explain(text, &error))?;
        Ok(Self { text: text.into(), regex })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

/// A config's patterns, matched all at once, since there may be thousands.
pub(crate) struct SkipList<'a> {
    names: BTreeSet<&'a str>,
    expressions: RegexSet,
}

impl<'a> SkipList<'a> {
    pub fn new(texts: &'a [String]) -> Result<Self, String> {
        let (mut names, mut sources) = (BTreeSet::new(), Vec::new());
        for text in texts {
            match expression(text)? {
                None => _ = names.insert(undotted(text)),
                Some(source) => sources.push(source),
            }
        }
        if sources.len() > MOST_EXPRESSIONS {
            return Err(format!("more than {MOST_EXPRESSIONS} patterns, which is the limit"));
        }
        let mut builder = RegexSetBuilder::new(sources);
        let built = builder.size_limit(MOST_SET_BYTES).dfa_size_limit(MOST_SET_BYTES).build();
        let expressions = built.map_err(|error| match error {
            regex::Error::CompiledTooBig(_) => format!("its skip list is too intricate. {error}"),
            // The set does not say which of them is wrong.
            _ => texts.iter().find_map(|text| text.parse::<Pattern>().err()).unwrap_or_default(),
        })?;
        Ok(Self { names, expressions })
    }

    pub fn matches(&self, module: &str) -> bool {
        (!self.names.is_empty() && runs_of_parts(module).any(|run| self.names.contains(run)))
            || self.expressions.is_match(module)
    }
}

/// Every stretch of whole parts of a dotted name.
fn runs_of_parts(name: &str) -> impl Iterator<Item = &str> {
    let tails = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
    ([name].into_iter().chain(tails))
        .flat_map(|tail| tail.match_indices('.').map(|(dot, _)| &tail[..dot]).chain([tail]))
}

/// None for a plain name.
fn expression(text: &str) -> Result<Option<String>, String> {
    if text.is_empty() || text.len() > MOST_BYTES {
        return Err(format!("a pattern of {} bytes, not 1 to {MOST_BYTES}", text.len()));
    }
    Ok(match text.strip_prefix("re:") {
        Some(expression) => Some(format!("^(?:{expression})")),
        None if !text.contains(['*', '?']) => None,
        None => {
            let escaped = regex::escape(undotted(text));
            Some(format!(r"(^|\.){}($|\.)", escaped.replace(r"\*", ".*").replace(r"\?", ".")))
        }
    })
}

fn explain(text: &str, error: &regex::Error) -> String {
    // The lines before the last repeat the expression.
    let report = error.to_string();
    let reason = report.lines().last().unwrap_or_default().trim_start_matches("error: ");
    format!("{} ({reason})", quoted(text))
}
