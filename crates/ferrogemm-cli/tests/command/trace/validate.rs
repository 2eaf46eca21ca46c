use std::fs::File;

use serde_json::json;

use super::*;

const ALL_READ: &str =
    "Read 1 definition, 2 workloads, 1 solution and 1 trace: 0 faults, 0 warnings\n";

#[test]
fn marks_line_ends_blank_lines_and_quoted_numbers_are_no_fault() {
    for line_end in ["\n", "\r\n", "\r", " \r\n\t\n\n"] {
        let sample = Sample::new();
        for name in [DEFINITION, SOLUTION, WORKLOADS, TRACES] {
            let text = sample.read(name).trim_end().replace('\n', line_end);
            let text = text.replace(": 16", ": \"16\"").replace("6.0", "\"6.0\"");
            sample.write(name, format!("\u{feff}{line_end}{text}"));
        }
        sample.write("definitions/._small.json", b"\0\x05");
        assert_eq!(sample.run("validate .", 0), ALL_READ);
    }
}

#[test]
fn each_fault_is_named_by_file_line_and_field() {
    let sample = Sample::new();
    // Each case replaces some text, and the fault must be on that line.
    let cases = [
        (DEFINITION, "\"value\": 8", "\"value\": -8", "axes.N.value: expected a whole number"),
        (DEFINITION, "\"var\"", "\"free\"", "axes.M.type: expected one of const, var"),
        (DEFINITION, "\"float16\"", "\"half\"", "inputs.A.dtype: expected one of float32"),
        (DEFINITION, "\"M\",", "\"Q\",", "inputs.A.shape[0]: expected the name of one of the axes"),
        (DEFINITION, "\"C\":", "\"A\":", "outputs.A: is also the name of an input"),
        (DEFINITION, "\"B\":", "\"A\":", "the key `A` is given twice"),
        (DEFINITION, "\"gemm\"", "gemm", "not valid JSON: expected a value, found `gemm,`"),
        (DEFINITION, "def run", "def walk", "reference: defines no function `run`"),
        (
            DEFINITION,
            "A @ B.T",
            "A @",
            "reference: not valid Python: invalid syntax, in its line 2",
        ),
        (DEFINITION, "M > 0", "M >", "constraints[0]: not valid Python"),
        (SOLUTION, "\"me\"", "\"\"", "author: is empty"),
        (SOLUTION, "b.h", "../b.h", "sources[1].path: expected a file's path inside"),
        (SOLUTION, "b.h", "/b.h", "sources[1].path: expected a file's path inside"),
        (SOLUTION, "b.h", "./a.cu", "sources[1].path: is given twice"),
        (SOLUTION, "a.cu::run", "run", "spec.entry_point: expected a file and a function"),
        (SOLUTION, "a.cu::run", "c.cu::run", "spec.entry_point: c.cu is not among the sources"),
        (WORKLOADS, "\"M\":2", "\"M\":2.5", "workload.axes.M: expected a whole number"),
        (WORKLOADS, "\"M\":2", "", "workload.axes.M: is missing"),
        (WORKLOADS, "\"M\":2", "\"M\":9223372036854775807", "workload.axes: `A` would exceed"),
        (WORKLOADS, "{}", "{\"type\":\"scalar\"}", "workload.inputs.A.value: is missing"),
        (WORKLOADS, "\"workload\"", "\"solution\":\"x\",\"workload\"", "solution: expected null"),
        (TRACES, "PASSED", "INCORRECT_NUMERICAL", "evaluation.performance: expected null"),
        (TRACES, "\"correctness\"", "\"errors\"", "evaluation.correctness: is missing"),
        (TRACES, "6.0", "-Infinity", "evaluation.performance.speedup_factor: expected a number"),
    ];
    for (name, old, new, message) in cases {
        let sound = sample.read(name);
        let line = 1 + sound[..sound.find(old).unwrap()].matches('\n').count();
        sample.write(name, sound.replacen(old, new, 1).replace('\n', "\r\n"));
        let printed = sample.run("validate .", 1);
        assert!(printed.contains(&format!("./{name}:{line}: fault: {message}")), "{printed}");
        assert!(printed.contains(": 1 fault,"), "{printed}");
        sample.write(name, sound);
    }
}

#[test]
fn names_must_be_unique_and_all_faults_are_listed() {
    let sample = Sample::new();
    sample.write("definitions/twin.json", sample.read(DEFINITION));
    sample.write("solutions/twin.json", sample.read(SOLUTION));
    sample.write("solutions/bare.json", "{}");
    let printed = sample.run("validate .", 1);
    assert!(printed.contains(&format!("twin.json:2: fault: name: is also used in ./{DEFINITION}")));
    assert!(printed.contains(&format!("twin.json:2: fault: name: is also used in ./{SOLUTION}")));
    assert_eq!(printed.matches("bare.json:1: fault:").count(), 5, "{printed}");
    sample.expect("validate definitions", 1, "has none of the folders");
}

#[test]
fn files_past_the_limits_are_refused() {
    let sample = Sample::new();
    File::create(sample.path("definitions/huge.json")).unwrap().set_len(1 << 36).unwrap();
    File::create(sample.path("traces/huge.jsonl")).unwrap().set_len(1 << 36).unwrap();
    sample.write("definitions/deep.json", "[".repeat(1 << 20));
    sample.write("definitions/wide.json", format!("[{}0]", "0,".repeat(1 << 20)));
    sample.write("definitions/utf16.json", b"\xff\xfe{\0}\0");
    sample.write("definitions/latin.json", b"{\n\"caf\xe9\": 1}");
    std::os::unix::fs::symlink("/dev/zero", sample.path("definitions/endless.json")).unwrap();
    std::os::unix::fs::symlink("..", sample.path("definitions/gemm/loop")).unwrap();
    let printed = sample.run("validate .", 1);
    for message in [
        "huge.json: fault: is larger than 32 MiB",
        "huge.jsonl: fault: is larger than 1024 MiB",
        "deep.json:1: fault: is nested more than 64 levels deep",
        "wide.json:1: fault: holds more than 1000000 values",
        "utf16.json: fault: is UTF-16",
        "latin.json:2: fault: is not UTF-8",
        "endless.json: fault: is not a plain file",
        ": 7 faults,",
    ] {
        assert!(printed.contains(message), "{message}: {printed}");
    }
}

#[test]
fn stored_inputs_are_checked_against_the_definition() {
    let sample = Sample::new();
    let mut line = workload(1);
    line["workload"]["inputs"]["A"] = json!({"path": "blob/a", "tensor_key": "a"});
    sample.write(WORKLOADS, line.to_string());
    sample.expect("validate .", 0, "warning: workload.inputs.A.path: blob/a is missing");
    sample.write("blob/a", "version 1 of a pointer");
    sample.expect("validate .", 0, "Git LFS pointer");
    for (key, rows, data_bytes, status, message) in [
        ("a", 1, 32, 0, "0 faults, 0 warnings"),
        ("b", 1, 32, 1, "has no tensor `a`"),
        ("a", 2, 32, 1, "as \"F16\" [2,16], where the definition has \"F16\" [1,16]"),
        ("a", 1, 31, 1, "is not a whole safetensors file"),
    ] {
        let entry = json!({"dtype": "F16", "shape": [rows, 16], "data_offsets": [0, 32]});
        let header = json!({key: entry}).to_string().into_bytes();
        let length = (header.len() as u64).to_le_bytes().into();
        sample.write("blob/a", [length, header, vec![0; data_bytes]].concat());
        sample.expect("validate .", status, message);
    }
}

#[test]
fn nothing_in_the_folder_is_executed() {
    let sample = Sample::new();
    let code = "open('ran', 'w')\ndef run(): pass";
    let mut definition = definition();
    definition["reference"] = code.into();
    sample.write(DEFINITION, definition.to_string());
    sample.write("ast.py", code);
    assert_eq!(sample.run("validate .", 0), ALL_READ);
    assert!(!sample.path("ran").exists());
    sample.expect("validate . --python absent", 0, "were not parsed");
}
