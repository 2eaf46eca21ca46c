//! Runs the built command as a user would.

mod compilers;
mod precompile;
mod trace;
mod tune;

use std::fs;
use std::path::Path;
use std::process::Command;

use ferrogemm::Gpu;
use ferrogemm::internals::nvrtc;
use serde_json::Value;
use tempfile::TempDir;

/// A command line, with its kernel cache in `folder`.
fn command(folder: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrogemm"));
    command.args(line.split_whitespace()).env("FERROGEMM_CACHE_DIR", folder);
    command
}

/// Checks the exit status, and returns standard output and standard error.
fn finish(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(status), "{output:?}");
    (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

fn run(line: &str, status: i32) -> (String, String) {
    finish(&mut command(TempDir::new().unwrap().path(), line), status)
}

#[test]
fn bench_reports_each_operation_and_shape_as_json() {
    let (out, errors) = run("bench 1x1x1 3x130x200 --json", 0);
    let report: Value = serde_json::from_str(&out).unwrap();
    let on_cpu = Gpu::count() == 0;
    assert_eq!(report["device"], if on_cpu { "cpu" } else { "cuda:0" });
    assert_eq!(errors.contains("times the CPU"), on_cpu);

    let results = report["results"].as_array().unwrap();
    let ops: Vec<_> = results.iter().map(|result| result["op"].as_str().unwrap()).collect();
    assert_eq!(ops, ["fp8", "fp8", "wgrad", "wgrad", "bf16", "bf16"]);
    let (values, outputs) = (133.0 * 200.0, 3.0 * 130.0);
    let fp8_bytes = values + (3.0 + 2.0) * 2.0 * 4.0 + outputs * 2.0;
    let wgrad_bytes = values + 133.0 * 2.0 * 4.0 + outputs * 8.0;
    for (index, bytes) in [(1, fp8_bytes), (3, wgrad_bytes), (5, (values + outputs) * 2.0)] {
        let figure = |name: &str| results[index][name].as_f64().unwrap();
        let flops = figure("tflops") * figure("microseconds") * 1e6;
        assert_eq!(flops.round(), 2.0 * outputs * 200.0);
        assert_eq!((figure("gb_per_s") * figure("microseconds") * 1e3).round(), bytes);
        assert!(figure("relative_error") > 0.0 && figure("relative_error") < 2.5e-3);
    }
}

#[test]
fn bench_prints_a_table() {
    let (out, errors) = run("bench 2,8,16 --op bf16 --device cpu", 0);
    let last: Vec<_> = out.lines().last().unwrap().split_whitespace().collect();
    assert!(out.starts_with("cpu: ") && out.contains("TFLOPS") && errors.is_empty());
    assert_eq!((&last[..4], last.len()), (&["bf16", "2", "8", "16"][..], 8));
}

#[test]
fn bench_checks_every_format_with_and_without_groups() {
    let ops = "fp8,wgrad,bf16,fp16,mxfp8,mxfp4,nvfp4,fp8_fp4,row:row,mxfp8_e5m2:mxfp4,mxfp8:mxfp8+,\
               int4,f16:int4_g32_f16_zp,bf16:int4_zp";
    for groups in [None, Some(3)] {
        let option = groups.map(|count| format!("--groups {count}")).unwrap_or_default();
        let (out, _) = run(&format!("bench 5x40x200 --json --op {ops} {option}"), 0);
        let report: Value = serde_json::from_str(&out).unwrap();
        let results = report["results"].as_array().unwrap();
        assert!(results.iter().map(|result| result["op"].as_str().unwrap()).eq(ops.split(',')));
        for result in results {
            let flops =
                result["tflops"].as_f64().unwrap() * result["microseconds"].as_f64().unwrap() * 1e6;
            assert_eq!(
                (result["groups"].as_u64(), flops.round() as u64),
                (groups, 80_000 * groups.unwrap_or(1))
            );
        }
    }
    for (line, complaint) in [
        ("bench 4x4x7 --op mxfp4", "even"),
        ("bench 4x4x256 --op channel:block", "along K"),
        ("bench 4x4x256 --op mxfp4:bf16", "b: no kernel takes"),
        ("bench 2000000000x4x4 --groups 2", "groups"),
    ] {
        assert!(run(line, 1).1.contains(complaint), "{line}");
    }
    assert!(run("bench --groups 2", 2).1.contains("MxNxK"));
}

#[test]
fn explain_shows_each_route() {
    let folder = TempDir::new().unwrap();
    for (line, parts) in [
        ("64x512x1024 --op nvfp4", ["swapped", "ferrogemm_gemm_bf16_nvfp4"]),
        ("8x512x1024 --op nvfp4 --groups 8", ["mixed-input", "ferrogemm_mixed_grouped_gemm"]),
        ("512x512x1024 --op mxfp4 --gpu a100", ["pre-pass:  dequantize to BF16", "gemm_bf16"]),
        ("16x512x1024 --op bf16:int4_g32_zp", ["mixed-input", "bf16_int4_zp_bf16x32"]),
        (
            "512x512x1024 --op f16:int4_f16 --gpu a100",
            ["pre-pass:  dequantize to FP16", "gemm_f16"],
        ),
    ] {
        let gpu = if line.contains("--gpu") { "" } else { "--gpu h100" };
        let (out, _) = finish(&mut command(folder.path(), &format!("explain {line} {gpu}")), 0);
        assert!(parts.iter().all(|part| out.contains(part)), "{out}");
    }
}

#[test]
fn wrong_usage_names_the_argument() {
    for (line, named) in [
        ("bench 1x2", "MxNxK"),
        ("bench 0x1x1", "MxNxK"),
        ("bench 1x1x99999999999", "MxNxK"),
        ("bench --op fp4", "--op"),
        ("bench --device tpu", "--device"),
        ("explain 1x1x1 --gpu voodoo", "h100"),
        ("explain 1x1x1 --sm-limit 0", "--sm-limit"),
        ("cache", "clear"),
    ] {
        assert!(run(line, 2).1.contains(named), "{line}");
    }
}

#[test]
fn impossible_requests_fail_with_a_message() {
    assert!(run("bench 4294967295x4294967295x1", 1).1.contains("out of memory"));
    assert!(run("explain 4294967295x4294967295x4294967295", 1).1.starts_with("error: "));
    let (out, errors) = run("bench 1x1x1 --device cuda:999", 1);
    assert!(out.is_empty() && errors.starts_with("error: "));
}

#[test]
fn doctor_checks_every_part() {
    let (out, _) = run("doctor", 0);
    for line in
        ["ok    cpu", "ok    cache", " driver ", &nvrtc(None).unwrap().path.to_string_lossy()]
    {
        assert!(out.contains(line), "{out}");
    }
    assert_eq!(out.matches("ok    cuda:").count(), Gpu::count() as usize);
}

#[test]
fn nvrtc_is_found_in_wheels_and_toolkits() {
    let real = nvrtc(None).unwrap();
    let name = format!("libnvrtc.so.{}", real.version.0);
    if !real.path.is_absolute() {
        return eprintln!("skipped: the system's loader found NVRTC, so its folder is unknown");
    }
    for (variable, inside) in [
        ("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/cu13/lib"),
        ("CONDA_PREFIX", "lib/python3.9/site-packages/nvidia/cuda_nvrtc/lib"),
        ("CUDA_HOME", "lib64"),
        ("CARGO_MANIFEST_DIR", ".venv/lib/python3.11/site-packages/nvidia/cu13/lib"),
    ] {
        let root = TempDir::new().unwrap();
        fs::write(root.path().join("Cargo.toml"), "").unwrap();
        let library = root.path().join(inside).join(&name);
        fs::create_dir_all(root.path().join(inside).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(real.path.parent().unwrap(), root.path().join(inside)).unwrap();
        let mut doctor = command(root.path(), "doctor");
        for other in ["FERROGEMM_NVRTC", "VIRTUAL_ENV", "CONDA_PREFIX", "CARGO_MANIFEST_DIR"] {
            doctor.env_remove(other);
        }
        doctor.env("PATH", root.path()).env(variable, root.path()).current_dir(root.path());
        let (out, _) = finish(&mut doctor, 0);
        assert!(out.contains(&*library.to_string_lossy()), "{variable}: {out}");
    }
}

#[test]
fn explain_plans_for_a_named_gpu_and_fills_the_cache() {
    let folder = TempDir::new().unwrap();
    let run = |line| finish(&mut command(folder.path(), line), 0).0;
    fs::write(folder.path().join("notes.txt"), "keep").unwrap();
    assert_eq!(Path::new(run("cache path").trim_end()), folder.path());
    assert!(run("cache list").starts_with("0 kernels"));

    let explained = run("explain 4096x4096x7168 --gpu h20 --sm-limit 64");
    for part in ["on h20", "64 blocks", "spills:    0 bytes", "__global__"] {
        assert!(explained.contains(part), "{explained}");
    }
    let kernel = explained.lines().find_map(|line| line.strip_prefix("kernel:")).unwrap().trim();
    assert!(run("cache list").contains(kernel));
    assert!(run("cache clear").starts_with("Removed 1 kernel "));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_wrong_compiler_path_is_named() {
    let folder = TempDir::new().unwrap();
    let not_a_library = folder.path().join("libnvrtc.so");
    fs::write(&not_a_library, "text").unwrap();
    let mut explain = command(folder.path(), "explain 128x128x128 --gpu h100");
    let (_, errors) = finish(explain.env("FERROGEMM_NVRTC", &not_a_library), 1);
    assert!(errors.contains(&format!("FERROGEMM_NVRTC is {not_a_library:?}")), "{errors}");
}

#[test]
fn grouped_tiles_hold_the_busiest_expert() {
    for (mean, busiest) in [(4, 32), (12, 96), (24, 192), (100, 192)] {
        let (explained, _) = run(&format!("explain {mean}x5120x3072 --groups 48 --gpu h100"), 0);
        let tile = explained.lines().find_map(|line| line.strip_prefix("tile:")).unwrap();
        let of_m = tile.split(" by ").find_map(|side| side.trim().strip_suffix(" of M")).unwrap();
        assert!(of_m.parse::<u32>().unwrap() >= busiest, "{tile} for a mean of {mean}");
    }
}
