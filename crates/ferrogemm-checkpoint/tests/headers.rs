//! Which safetensors headers a checkpoint takes, and what it says of the others.

use std::fs;

use ferrogemm_checkpoint::{Checkpoint, Result};
use serde_json::{Value, json};
use tempfile::TempDir;

fn framed(header: &str, data_bytes: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_bytes]].concat()
}

fn open(content: &[u8]) -> Result<Checkpoint> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.safetensors"), content).unwrap();
    Checkpoint::open(folder.path())
}

#[test]
fn metadata_may_hold_what_python_writes() {
    let header = r#"{"__metadata__": {"loss": NaN},
        "w": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}}  "#;
    let checkpoint = open(&framed(header, 12)).unwrap();
    let entries = checkpoint.entries().map(|entry| (entry.name(), entry.dtype(), entry.shape()));
    assert_eq!(Vec::from_iter(entries), [("w", "bfloat16", &[2, 3][..])]);
}

#[test]
fn a_file_without_a_header_is_explained() {
    for (content, problem) in [
        (&b""[..], "truncated before its list of tensors ends"),
        (&framed("{}", 0)[..9], "truncated before its list of tensors ends"),
        (b"version 1 of a pointer", "git lfs pull"),
        (&100_000_001_u64.to_le_bytes(), "its header would exceed 100 MB"),
        (&framed("[]", 0), "a bad safetensors header: expected a JSON object"),
    ] {
        let error = open(content).unwrap_err();
        assert!(error.problem.contains(problem), "{error}");
    }
}

#[test]
fn a_header_past_a_limit_is_refused() {
    let empty = json!({"dtype": "U8", "shape": [0], "data_offsets": [0, 0]});
    let named = |length| framed(&json!({"w".repeat(length): empty}).to_string(), 0);
    assert_eq!(open(&named(1024)).unwrap().entries().count(), 1);
    let error = open(&named(500_000)).unwrap_err().to_string();
    assert!(error.contains("more than 1024 bytes") && error.len() < 500, "{error}");

    let crowded = format!(r#"{{{}"w":0}}"#, r#""w":0,"#.repeat(250_000));
    let error = open(&framed(&crowded, 0)).unwrap_err();
    assert!(error.problem.contains("more than 250000 entries"), "{error}");
}

#[test]
fn every_tensor_must_be_sound_and_together_they_fill_the_file() {
    let file = |dtype: &str, offsets: Value, data_bytes| {
        let tensor = json!({"dtype": dtype, "shape": [4], "data_offsets": offsets});
        framed(&json!({"w": tensor}).to_string(), data_bytes)
    };
    for (content, problem) in [
        (file("F6_E2M3", json!([0, 3]), 3), r#"tensor "w": unsupported type "F6_E2M3""#),
        (file("F4", json!([0, 4]), 4), "takes 2 bytes, but data_offsets is [0, 4]"),
        (file("I8", json!([0, 5]), 5), "I8 [4] takes 4 bytes, but data_offsets is [0, 5]"),
        (file("I8", json!([0, 4, 4]), 4), "data_offsets is [0, 4, 4]"),
        (file("I8", json!(null), 4), "data_offsets: expected a list"),
        (file("I8", json!([1, 5]), 5), "does not start where the previous tensor's ends"),
        (file("I8", json!([0, 4]), 3), "the file is truncated"),
        (file("I8", json!([0, 4]), 6), "2 bytes follow the last tensor"),
    ] {
        let error = open(&content).unwrap_err().to_string();
        assert!(error.contains(problem), "{error}");
    }
}
