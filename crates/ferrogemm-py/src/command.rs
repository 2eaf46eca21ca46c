//! The `ferrogemm` command.

use std::ffi::OsString;

use pyo3::prelude::*;

use crate::error::{Result, catch_panic};
use crate::wheels;

/// Runs a command line, whose first word is the program's name, and returns its exit status.
#[pyfunction]
#[pyo3(signature = (arguments, /))]
pub fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> Result<i32> {
    wheels::offer(py)?;
    catch_panic(|| Ok(py.detach(|| ferrogemm_cli::main(arguments))))
}
