//! The choice of compiler, and DeepGEMM's environment variables.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::TempDir;

use crate::{command, finish};

/// Compiles one kernel under these variables, and returns standard error.
fn explain(cache: &Path, variables: &[(&str, &str)], status: i32) -> String {
    let mut explain = command(cache, "explain 1x8x128 --gpu h100");
    explain.env("DG_JIT_PRINT_COMPILER_COMMAND", "1").envs(variables.iter().copied());
    finish(&mut explain, status).1
}

/// The path of a program that gives nvcc's version, and then runs `command`.
fn fake_nvcc(folder: &Path, command: &str) -> String {
    let path = folder.join("nvcc $(x)");
    fs::write(&path, format!("#!/bin/sh\necho 'tools, release 12.9, V12.9.1'\n{command}\n"))
        .unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path.to_str().unwrap().to_owned()
}

#[test]
fn a_missing_or_broken_nvcc_is_an_error_only_if_it_was_demanded() {
    let folder = TempDir::new().unwrap();
    let broken = fake_nvcc(folder.path(), "[ \"$1\" = --version ]");
    for (path, complaint) in [("/nowhere/nvcc", "no usable nvcc"), (&*broken, "no machine code")] {
        let (cache, named) = (TempDir::new().unwrap(), ("DG_JIT_NVCC_COMPILER", path));
        let errors = explain(cache.path(), &[named, ("DG_JIT_USE_NVRTC", "0")], 0);
        assert!(errors.contains("libnvrtc"), "{errors}");
        assert_eq!(explain(cache.path(), &[named, ("DG_JIT_USE_NVRTC", "0")], 0), "");
        let errors = explain(cache.path(), &[named, ("FERROGEMM_COMPILER", "nvcc")], 1);
        assert!(errors.contains(complaint), "{errors}");
    }
    assert!(explain(folder.path(), &[("FERROGEMM_COMPILER", "gcc")], 1).contains("nvrtc or nvcc"));
}

#[test]
fn deep_gemm_variables_choose_the_folder_and_what_is_printed() {
    let folder = TempDir::new().unwrap();
    let variables = [("DG_JIT_CACHE_DIR", folder.path().to_str().unwrap()), ("DG_JIT_DEBUG", "1")];
    let errors = explain(Path::new(""), &variables, 0);
    for text in ["using ferrogemm_gemm", "struct Parameters", "sm_90a", "registers"] {
        assert!(errors.contains(text), "{text} is not in {errors}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_compile_past_its_deadline_fails_and_names_the_kernel() {
    let folder = TempDir::new().unwrap();
    let endless = fake_nvcc(folder.path(), "[ \"$1\" = --version ] || while :; do :; done");
    let timeout = |seconds| ("FERROGEMM_COMPILE_TIMEOUT", seconds);
    // NVRTC is still at work when the process ends, which must not change the status.
    for variables in [&[timeout("0.2"), ("FERROGEMM_NVCC", &endless)][..], &[timeout("0.001")]] {
        let errors = explain(folder.path(), variables, 1);
        assert!(errors.contains("compiling ferrogemm_gemm"), "{errors}");
        assert!(
            errors.contains(&format!("did not finish within {} s", variables[0].1)),
            "{errors}"
        );
    }
    for bad in ["0", "-1", "soon", "NaN", "inf"] {
        let errors = explain(folder.path(), &[timeout(bad)], 1);
        assert!(errors.contains("FERROGEMM_COMPILE_TIMEOUT: expected seconds"), "{errors}");
    }
}
