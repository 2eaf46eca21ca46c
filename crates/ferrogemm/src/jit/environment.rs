//! The environment variables that steer compiling. DeepGEMM's count too, after ferrogemm's own.
//! Engines set them after import, so they are read whenever a kernel is not in memory.

use std::env;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use crate::{Error, Result};

pub(super) const TIMEOUT_VARIABLE: &str = "FERROGEMM_COMPILE_TIMEOUT";
/// A kernel takes about a second, so this leaves room for a host that is badly overloaded.
const USUAL_TIMEOUT: Duration = Duration::from_secs(120);

/// A variable's value, unless it is unset or empty.
pub(super) fn path_from(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn switch(variable: &str) -> Option<bool> {
    Some(env::var(variable).ok()?.trim().parse::<i64>().ok()? != 0)
}

pub(super) fn cache_folder() -> Option<PathBuf> {
    path_from("FERROGEMM_CACHE_DIR").or_else(|| path_from("DG_JIT_CACHE_DIR"))
}

pub(super) fn nvcc_path() -> Option<PathBuf> {
    path_from("FERROGEMM_NVCC").or_else(|| path_from("DG_JIT_NVCC_COMPILER"))
}

/// How long a caller waits for one kernel.
pub(super) fn compile_timeout() -> Result<Duration> {
    let Some(text) = path_from(TIMEOUT_VARIABLE) else { return Ok(USUAL_TIMEOUT) };
    let seconds = text.to_string_lossy().trim().parse().ok().filter(|&seconds| seconds > 0.0);
    let refuse = || Error::invalid(TIMEOUT_VARIABLE, "seconds, above 0", format!("{text:?}"));
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(refuse)
}

/// Which compiler has been asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wish {
    Nvrtc,
    Nvcc,
    /// Engines say this by default, also where there is no nvcc.
    NvccIfItWorks,
}

impl Wish {
    pub fn current() -> Result<Self> {
        let Some(name) = path_from("FERROGEMM_COMPILER") else {
            let uses_nvrtc = switch("DG_JIT_USE_NVRTC").unwrap_or_else(|| nvcc_path().is_none());
            return Ok(if uses_nvrtc { Self::Nvrtc } else { Self::NvccIfItWorks });
        };
        match name.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "nvrtc" => Ok(Self::Nvrtc),
            "nvcc" => Ok(Self::Nvcc),
            _ => Err(Error::invalid("FERROGEMM_COMPILER", "nvrtc or nvcc", format!("{name:?}"))),
        }
    }
}

/// What can be printed on request.
#[derive(Clone, Copy)]
pub(super) enum Topic {
    Kernels,
    Commands,
    Reports,
    Sources,
}

impl Topic {
    pub fn print(self, text: impl Display) {
        let variable = match self {
            Self::Kernels => "DG_PRINT_CONFIGS",
            Self::Commands => "DG_JIT_PRINT_COMPILER_COMMAND",
            Self::Reports => "DG_JIT_PTXAS_VERBOSE",
            Self::Sources => "DG_JIT_DEBUG",
        };
        if [variable, "DG_JIT_DEBUG"].into_iter().any(|name| switch(name) == Some(true)) {
            // A closed stream must not fail the call.
            let _ = writeln!(io::stderr(), "ferrogemm: {text}");
        }
    }
}
