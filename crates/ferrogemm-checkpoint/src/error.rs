//! The one error type of the crate.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};

/// The result of every fallible call.
pub type Result<T> = std::result::Result<T, Error>;

/// A file could not be read, understood or written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Error {
    /// The file or folder.
    pub path: PathBuf,
    /// The tensor, where the problem concerns one.
    pub tensor: Option<String>,
    /// What is wrong.
    pub problem: String,
}

impl Error {
    pub(crate) fn new(path: &Path, problem: impl Display) -> Self {
        Self { path: path.into(), tensor: None, problem: problem.to_string() }
    }

    pub(crate) fn about(self, tensor: &str) -> Self {
        Self { tensor: Some(tensor.into()), ..self }
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}: ", printable(&self.path.to_string_lossy()))?;
        if let Some(tensor) = &self.tensor {
            write!(formatter, "tensor {}: ", quoted(tensor))?;
        }
        formatter.write_str(&printable(&self.problem))
    }
}

impl std::error::Error for Error {}

/// Text from a file, shortened and made safe to print.
pub(crate) fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.200}"))
}

/// The text with escapes for whatever a terminal would obey or hide.
pub fn printable(text: &str) -> String {
    let harmless = ['"', '\'', '\\'];
    let escape = |piece: &str| {
        let rest = piece.trim_end_matches(harmless);
        format!("{}{}", rest.escape_debug(), &piece[rest.len()..])
    };
    text.split_inclusive(harmless).map(escape).collect()
}

/// Names the file that a failure concerns.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T, E: Display> At<T> for std::result::Result<T, E> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|problem| Error::new(path, problem))
    }
}
