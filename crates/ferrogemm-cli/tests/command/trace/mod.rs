//! `ferrogemm trace`, but for running solutions, which needs torch and is tested from Python.

mod blobs;
mod pack;
mod validate;

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{command, finish};

const DEFINITION: &str = "definitions/gemm/small.json";
const SOLUTION: &str = "solutions/mine.json";
const WORKLOADS: &str = "workloads/gemm/small.jsonl";
const TRACES: &str = "traces/gemm/small.jsonl";

fn definition() -> Value {
    let tensor = |shape: [&str; 2]| json!({"shape": shape, "dtype": "float16"});
    json!({
        "name": "small",
        "op_type": "gemm",
        "axes": {"M": {"type": "var"}, "N": {"value": 8}, "K": {"type": "const", "value": 16}},
        "inputs": {"A": tensor(["M", "K"]), "B": tensor(["N", "K"])},
        "outputs": {"C": tensor(["M", "N"])},
        "reference": "def run(A, B):\n    return A @ B.T\n",
        "constraints": ["M > 0"],
    })
}

fn solution() -> Value {
    json!({
        "name": "mine",
        "definition": "small",
        "author": "me",
        "spec": {"language": "cuda", "target_hardware": ["cuda"], "entry_point": "a.cu::run"},
        "sources": [{"path": "a.cu", "content": "x"}, {"path": "b.h", "content": "y"}],
    })
}

fn workload(m: u64) -> Value {
    let workload = json!({"uuid": format!("m{m}"), "axes": {"M": m}, "inputs": {"A": {}}});
    json!({"definition": "small", "workload": workload})
}

/// Without a time, the solution has failed.
fn trace(solution: &str, m: u64, hardware: &str, latency_ms: Option<f64>) -> Value {
    let mut trace = workload(m);
    trace["solution"] = solution.into();
    trace["evaluation"] = json!({
        "status": if latency_ms.is_some() { "PASSED" } else { "INCORRECT_NUMERICAL" },
        "environment": {"hardware": hardware},
        "timestamp": "2026-01-01T00:00:00",
        "correctness": {"max_absolute_error": "NaN"},
        "performance": latency_ms.map(|ms| json!({"latency_ms": ms, "speedup_factor": 6.0 / ms})),
    });
    trace
}

/// A sound folder with each kind of file.
struct Sample(TempDir);

impl Sample {
    fn new() -> Self {
        let sample = Self(TempDir::new().unwrap());
        sample.write(DEFINITION, format!("{:#}", definition()));
        sample.write(SOLUTION, format!("{:#}", solution()));
        sample.write(WORKLOADS, format!("{}\n{}\n", workload(1), workload(2)));
        sample.write(TRACES, format!("{}\n", trace("mine", 1, "H100", Some(1.0))));
        sample
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn json(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }

    /// Runs `ferrogemm trace` in the folder, and returns all that it printed.
    fn run(&self, line: &str, status: i32) -> String {
        let mut command = command(&self.path("cache"), &format!("trace {line}"));
        let (out, errors) = finish(command.current_dir(self.0.path()), status);
        out + &errors
    }

    #[track_caller]
    fn expect(&self, line: &str, status: i32, wanted: &str) {
        let printed = self.run(line, status);
        assert!(printed.contains(wanted), "no `{wanted}` in:\n{printed}");
    }
}

#[test]
fn report_shows_the_fastest_of_the_newest_results_that_passed() {
    let sample = Sample::new();
    let traces = [
        trace("regressed", 1, "H100", Some(0.5)),
        trace("slow", 1, "H100", Some(3.0)),
        trace("fast", 1, "H100", Some(2.0)),
        trace("regressed", 1, "H100", None),
        trace("slow", 2, "H100", None),
        trace("slow", 1, "L4", Some(1.5)),
    ];
    sample.write(TRACES, traces.map(|trace| format!("{trace}\n")).concat());
    let expected = "\
small on H100
  workload          ms  speed-up    passed  best solution
  M=1           2.0000     3.00x    2 of 3  fast
  M=2                -         -    0 of 1  none

small on L4
  workload          ms  speed-up    passed  best solution
  M=1           1.5000     4.00x    1 of 1  slow
  and 1 workload with no trace
";
    assert_eq!(sample.run("report .", 0), expected);
    let report: Value = serde_json::from_str(&sample.run("report . --json", 0)).unwrap();
    let best: Value =
        report["results"].as_array().unwrap().iter().map(|r| r["solution"].clone()).collect();
    assert_eq!(best, json!(["fast", null, "slow"]));
    sample.expect("report . --definitions large", 1, "none named \"large\"");
}

#[test]
fn solve_gives_reasons_and_keeps_edits() {
    let sample = Sample::new();
    let cases = [
        ("/op_type", json!("mamba_ssu"), "no operation of the type mamba_ssu"),
        (
            "/inputs/B/dtype",
            json!("int8"),
            "`B` is int8, where ferrogemm takes float16 or bfloat16",
        ),
        ("/inputs/B/dtype", json!("bfloat16"), "`A` and `B` differ in type"),
        ("/outputs/C/shape", json!(["N", "M"]), "expected `C` to be [M, N]"),
        ("/inputs/A/shape", json!(null), "expected `A` to be [M, K]"),
        ("/inputs", json!({}), "expected the signature (a, b) -> (out)"),
    ];
    for (pointer, value, reason) in cases {
        let mut other = definition();
        other["name"] = "other".into();
        *other.pointer_mut(pointer).unwrap() = value;
        sample.write("definitions/other.json", other.to_string());
        sample.expect("solve .", 0, &format!("{reason}\n  other\nSolved 1 of 2 definitions"));
    }
    let path = "solutions/ferrogemm/gemm/small/ferrogemm_small.json";
    let written = sample.read(path);
    sample.write(path, written.replace("b.T", "b.mT"));
    sample.expect("solve .", 0, "--force");
    assert!(sample.read(path).contains("b.mT"));
    sample.run("solve . --force", 0);
    assert_eq!(sample.read(path), written);
}

#[test]
fn names_stay_out_of_paths_programs_and_the_terminal() {
    let sample = Sample::new();
    let name = "../../../\u{1b}[2J\"\nimport os";
    let text = definition().to_string().replace("\"small\"", &json!(name).to_string());
    sample.write(DEFINITION, text.replace("\"A\":", "\"import os\":"));
    assert!(!sample.run("solve .", 0).contains('\u{1b}'));
    let only = |folder| fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    let written =
        sample.json(only(only(sample.path("solutions/ferrogemm/gemm"))).to_str().unwrap());
    assert_eq!(written["definition"], name);
    assert!(!written["sources"].to_string().contains("import os"));
}

#[test]
fn run_says_that_it_executes_code_and_what_it_lacks() {
    let sample = Sample::new();
    sample.expect("run --help", 0, "EXECUTES CODE");
    sample.expect("run . --python absent", 1, "cannot start \"absent\"");
    sample.expect("run . --python false", 1, "It needs torch");
    sample.expect("run . --solutions yours", 1, "none named \"yours\"");
    sample.expect("run . --atol NaN", 2, "expected a number");
    let other_run = fs::File::open(sample.0.path()).unwrap();
    other_run.lock().unwrap();
    sample.expect("run .", 1, "another run");
}
