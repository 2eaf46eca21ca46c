//! The `ferrogemm` command, as a function that both the binary and the Python wheel call.

mod bench;
mod cache;
mod case;
mod doctor;
mod explain;
mod hub;
mod parallel;
mod precompile;
mod quantize;
mod run;
mod selftest;
mod tune;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use clap::Parser;

type Failure = Box<dyn std::error::Error>;
type Result<T> = std::result::Result<T, Failure>;

/// Tensor-core kernels for large language models, compiled on first use.
#[derive(Parser)]
#[command(name = "ferrogemm", bin_name = "ferrogemm", version)]
enum Command {
    /// Check GEMMs against float64, then time them
    Bench(bench::Arguments),
    /// Check the driver, the GPUs, the compiler and the kernel cache
    Doctor,
    /// Show the plan, register report and source of one GEMM, with or without a GPU
    Explain(explain::Arguments),
    /// Compile every kernel that some weights or a model can need, with or without a GPU
    Precompile(precompile::Arguments),
    /// Convert a safetensors model to FP8, FP4 or INT4
    Quantize(quantize::Arguments),
    /// Run a command whose Python processes get ferrogemm when they import deep_gemm
    Run(run::Arguments),
    /// Check every family of kernels on a GPU against the CPU
    Selftest(selftest::Arguments),
    /// Time the candidate kernels for some shapes on this GPU, and store the winners
    Tune(tune::Arguments),
    /// Check, solve, run and compare kernels in FlashInfer-Bench's format
    #[command(subcommand)]
    Trace(ferrogemm_trace::Action),
    /// Show or empty the cache of compiled kernels
    #[command(subcommand)]
    Cache(cache::Action),
}

/// Runs a command line, whose first word is the program's name, and returns the exit status:
/// 0 for success, 1 for a failure and 2 for wrong usage. `site_folder` is the Python package's
/// folder of start-up code, which `run` needs, and `python` the interpreter that has it.
pub fn main(
    args: impl IntoIterator<Item = OsString>,
    site_folder: Option<&Path>,
    python: Option<&Path>,
) -> i32 {
    let command = match Command::try_parse_from(args) {
        Ok(command) => command,
        Err(usage) => {
            // Where printing fails there is nobody left to tell.
            let _ = usage.print();
            return usage.exit_code();
        }
    };
    let out = &mut io::stdout();
    let result = match command {
        Command::Bench(arguments) => bench::run(&arguments, out),
        Command::Doctor => doctor::run(out),
        Command::Explain(arguments) => explain::run(arguments, out),
        Command::Precompile(arguments) => precompile::run(&arguments, out),
        Command::Quantize(arguments) => quantize::run(&arguments, python, out),
        Command::Run(arguments) => run::run(&arguments, site_folder),
        Command::Selftest(arguments) => selftest::run(&arguments, out),
        Command::Tune(arguments) => tune::run(&arguments, out),
        Command::Trace(action) => ferrogemm_trace::run(action, python, out),
        Command::Cache(action) => cache::run(action, out),
    };
    match result.and_then(|()| Ok(out.flush()?)) {
        Err(failure) if !reader_has_left(&failure) => {
            let _ = writeln!(io::stderr(), "error: {failure}");
            1
        }
        _ => 0,
    }
}

fn reader_has_left(failure: &Failure) -> bool {
    failure.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe)
}
