//! `ferrogemm run`.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Becomes the command, so that signals and the exit status need no passing on. `site_folder`
/// holds the `sitecustomize` module that each Python process in its tree will start with.
pub fn run(arguments: &Arguments, site_folder: Option<&Path>) -> Result<()> {
    let folder = site_folder
        .ok_or("this needs the Python package. Install it, and use `python -m ferrogemm run`")?;
    let mut search_path = env::join_paths([folder])
        .map_err(|_| format!("PYTHONPATH cannot hold {folder:?}, which contains a colon"))?;
    if let Some(rest) = env::var_os("PYTHONPATH").filter(|rest| !rest.is_empty()) {
        search_path.extend([":".into(), rest]);
    }
    let (program, words) = arguments.command.split_first().ok_or("no command was given")?;
    let error = Command::new(program).args(words).env("PYTHONPATH", search_path).exec();
    Err(format!("cannot run {program:?}: {error}").into())
}
