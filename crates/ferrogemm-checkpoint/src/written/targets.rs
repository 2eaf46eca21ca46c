//! Names modules as compressed-tensors' configs do.
//!
//! Loaders match these against their own names, which often start otherwise than a file's. So a
//! module goes by the shortest end of its name that tells it from the others.

use std::collections::BTreeSet;

/// The modules that a pattern must not pick, each as its dotted parts from last to first.
pub(super) struct Others<'a>(BTreeSet<Vec<&'a str>>);

impl<'a> Others<'a> {
    pub fn new(modules: impl Iterator<Item = &'a str>) -> Self {
        Self(modules.map(|module| module.rsplit('.').collect()).collect())
    }

    pub fn target(&self, module: &'a str) -> String {
        // transformers takes any group with that word in a pattern for the experts' own.
        let end = self.distinct_end(module).filter(|end| !end.contains("experts"));
        end.map_or_else(|| module.into(), |end| format!(r"re:(.*\.)?{end}$"))
    }

    /// A loader may split a stack of experts into layers.
    pub fn ignore(&self, module: &'a str) -> String {
        let rest = if module.ends_with("experts") { r"($|\.)" } else { "$" };
        self.distinct_end(module)
            .map_or_else(|| module.into(), |end| format!(r"re:(.*\.)?{end}{rest}"))
    }

    /// Escaped for a regular expression. There is none if another module ends in the whole name.
    fn distinct_end(&self, module: &'a str) -> Option<String> {
        let parts = Vec::from_iter(module.rsplit('.'));
        let neighbours =
            [self.0.range(..parts.clone()).next_back(), self.0.range(parts.clone()..).next()];
        let shared =
            |other: &Vec<&str>| parts.iter().zip(other).take_while(|(a, b)| a == b).count();
        let count = neighbours.into_iter().flatten().map(shared).max().unwrap_or(0) + 1;
        let end = Vec::from_iter(parts.get(..count)?.iter().rev().copied());
        Some(regex::escape(&end.join(".")))
    }
}
