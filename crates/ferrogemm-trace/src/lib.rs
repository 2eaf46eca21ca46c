//! `ferrogemm trace`: the Definition, Solution, Workload and Trace files of FlashInfer-Bench.
//!
//! A command line parses an [`Action`] with clap, and hands it to [`run()`].

#![warn(missing_docs)]

mod blob;
mod document;
mod field;
mod files;
mod findings;
mod folder;
mod pack;
mod report;
mod run;
mod schema;
mod solve;
mod validate;

use std::error::Error;
use std::io::Write;
use std::path::{Path, PathBuf};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A subcommand with its arguments, which only clap can make.
#[derive(clap::Subcommand)]
#[non_exhaustive]
pub enum Action {
    /// Check a folder, and name the file, line and field of each fault. Executes nothing in it
    Validate(validate::Arguments),
    /// Turn source files and their config.toml into solution files
    Pack(pack::Arguments),
    /// Write a ferrogemm solution for each definition that has one, and say why others have none
    Solve(solve::Arguments),
    /// Check and time solutions, and append their traces. This EXECUTES CODE from the folder
    ///
    /// References, constraints and solutions are Python programs, and run with your rights and no
    /// sandbox. Use only folders that you trust. A second run goes on where the first one stopped.
    Run(run::Arguments),
    /// Show the best solution for each workload
    Report(report::Arguments),
}

/// Carries out an action, and prints to `out`. A failure to print comes back as its
/// [`std::io::Error`]. `own_python` is the interpreter that runs this command, if one does.
pub fn run(action: Action, own_python: Option<&Path>, out: &mut impl Write) -> Result<()> {
    match action {
        Action::Validate(arguments) => validate::run(&arguments, own_python, out),
        Action::Pack(arguments) => pack::run(&arguments, out),
        Action::Solve(arguments) => solve::run(&arguments, out),
        Action::Run(arguments) => run::run(&arguments, own_python, out),
        Action::Report(arguments) => report::run(&arguments, out),
    }
}

#[derive(clap::Args)]
struct Interpreter {
    /// The Python interpreter [default: the one that has this command, or else python3]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
}

impl Interpreter {
    fn or<'a>(&'a self, own: Option<&'a Path>) -> &'a Path {
        self.python.as_deref().or(own).unwrap_or(Path::new("python3"))
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Refuses a name on the command line that selects nothing.
fn require_known(option: &str, names: &[String], is_known: impl Fn(&str) -> bool) -> Result<()> {
    match names.iter().find(|name| !is_known(name)) {
        Some(name) => Err(format!("{option}: there is none named {name:?}").into()),
        None => Ok(()),
    }
}

/// No names select everything.
fn selects(names: &[String], name: &str) -> bool {
    names.is_empty() || names.iter().any(|selected| selected == name)
}
