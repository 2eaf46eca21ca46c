//! Models on the Hugging Face Hub, through its own Python client.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use ferrogemm_checkpoint::printable;

use crate::Result;

const FETCH: &str = include_str!("hub.py");

/// `source` itself, unless nothing has that path and it reads as OWNER/NAME.
pub fn folder(source: &Path, python: Option<&Path>) -> Result<PathBuf> {
    let is_absent = source.symlink_metadata().is_err();
    let Some(name) = source.to_str().filter(|name| is_absent && is_hub_name(name)) else {
        return Ok(source.into());
    };
    let python = python.unwrap_or(Path::new("python3"));
    let mut command = Command::new(python);
    command.args(["-c", FETCH, name]).stdin(Stdio::null()).stderr(Stdio::inherit());
    let problem = match command.output() {
        Ok(done) if done.status.success() => return Ok(OsString::from_vec(done.stdout).into()),
        Ok(failed) if failed.stdout.is_empty() => {
            format!("its client failed, with {}", failed.status)
        }
        Ok(failed) => printable(&String::from_utf8_lossy(&failed.stdout)),
        Err(error) => format!("its client needs {python:?}, which did not start: {error}"),
    };
    Err(format!("{name}: no such folder. As a name on the Hugging Face Hub, {problem}").into())
}

fn is_hub_name(text: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
    };
    let is_file = text.ends_with(".safetensors");
    text.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name) && !is_file)
}
