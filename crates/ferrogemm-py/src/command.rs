//! The `ferrogemm` command.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

use crate::error::{Result, catch_panic};
use crate::wheels;

/// Runs a command line, whose first word is the program's name, and returns its exit status.
#[pyfunction]
#[pyo3(signature = (arguments, site_folder, /))]
pub fn run_command(py: Python<'_>, arguments: Vec<OsString>, site_folder: PathBuf) -> Result<i32> {
    wheels::offer(py)?;
    let python: Option<PathBuf> = py.import("sys")?.getattr("executable")?.extract()?;
    let run = || ferrogemm_cli::main(arguments, Some(&site_folder), python.as_deref());
    catch_panic(|| Ok(py.detach(run)))
}

/// How often this process has run the compiler.
#[pyfunction]
pub fn compile_count() -> u64 {
    ferrogemm::internals::compile_count()
}
