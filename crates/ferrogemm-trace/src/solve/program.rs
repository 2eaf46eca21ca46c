//! The source of a solution.

use super::signature::Parameter;

/// A program, or why there is none.
pub type Solved = Result<Program, String>;

pub struct Program {
    pub description: &'static str,
    pub source: String,
}

impl Program {
    pub fn new(description: &'static str, parameters: &[Parameter], body: &str) -> Self {
        let names: Vec<_> = parameters.iter().map(|parameter| parameter.0).collect();
        let body: String = body.lines().map(|line| format!("    {}\n", line.trim())).collect();
        let torch = if body.contains("torch.") { "import torch\n" } else { "" };
        let source = format!("import ferrogemm\n{torch}\n\ndef run({}):\n{body}", names.join(", "));
        Self { description, source }
    }
}
