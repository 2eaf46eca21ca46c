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

#[test]
fn a_missing_or_broken_nvcc_is_an_error_only_if_it_was_demanded() {
    let folder = TempDir::new().unwrap();
    let broken = folder.path().join("nvcc $(x)");
    let script = "#!/bin/sh\necho 'tools, release 12.9, V12.9.1'\n[ \"$1\" = --version ]\n";
    fs::write(&broken, script).unwrap();
    fs::set_permissions(&broken, fs::Permissions::from_mode(0o755)).unwrap();
    for (path, complaint) in
        [("/nowhere/nvcc", "no usable nvcc"), (broken.to_str().unwrap(), "no machine code")]
    {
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
