//! The environment variables that steer compiling. DeepGEMM's count too, after ferrogemm's own.
//! Engines set them after import, so they are read whenever a kernel is not in memory.

use std::env;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;

use crate::{Error, Result};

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
