//! A blob shares its reader with checkpoints, but only the tensor that is named must be sound.

use std::fs::File;

use super::*;

const BLOB: &str = "blob/a";
const SOUND: &str = "0 faults, 0 warnings";
const NOT_WHOLE: &str = "blob/a is not a whole safetensors file";

/// Its one workload takes `A`, of shape [1, 16], from the blob's tensor `a`.
fn sample_with_stored(dtype: &str) -> Sample {
    let (sample, mut definition, mut line) = (Sample::new(), definition(), workload(1));
    definition["inputs"]["A"]["dtype"] = dtype.into();
    line["workload"]["inputs"]["A"] = json!({"path": BLOB, "tensor_key": "a"});
    sample.write(DEFINITION, definition.to_string());
    sample.write(WORKLOADS, line.to_string());
    sample
}

fn framed(header: &str, data_bytes: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data_bytes]].concat()
}

#[test]
fn every_type_of_a_definition_can_be_stored() {
    for (dtype, stored, columns, bytes) in [
        ("float32", "F32", 16, 64),
        ("float16", "F16", 16, 32),
        ("bfloat16", "BF16", 16, 32),
        ("float8_e4m3fn", "F8_E4M3", 16, 16),
        ("float8_e5m2", "F8_E5M2", 16, 16),
        ("float4_e2m1", "F4", 32, 16),
        ("int64", "I64", 16, 128),
        ("int32", "I32", 16, 64),
        ("int16", "I16", 16, 32),
        ("int8", "I8", 16, 16),
        ("bool", "BOOL", 16, 16),
    ] {
        let sample = sample_with_stored(dtype);
        let tensor = json!({"dtype": stored, "shape": [1, columns], "data_offsets": [0, bytes]});
        sample.write(BLOB, framed(&json!({"a": tensor}).to_string(), bytes));
        sample.expect("validate .", 0, SOUND);
    }
}

#[test]
fn other_tensors_gaps_and_trailing_bytes_are_no_fault() {
    let sample = sample_with_stored("float16");
    let header = json!({
        "a": {"dtype": "F16", "shape": [1, 16], "data_offsets": [8, 40]},
        "overlapping": {"dtype": "F6_E2M3", "shape": [16], "data_offsets": [4, 16]},
        "cut_off": {"dtype": "U8", "shape": [100], "data_offsets": [100, 200]},
        "no_tensor": 1,
    });
    sample.write(BLOB, framed(&header.to_string(), 50));
    sample.expect("validate .", 0, SOUND);
}

#[test]
fn damaged_files_are_faults() {
    let sample = sample_with_stored("float16");
    let at = |offsets: Value| {
        let tensor = json!({"dtype": "F16", "shape": [1, 16], "data_offsets": offsets});
        framed(&json!({"a": tensor}).to_string(), 64)
    };
    for content in [
        Vec::new(),
        at(json!([0, 32]))[..20].into(),
        framed("{", 0),
        at(json!([0, 64])),
        at(json!([32, 0])),
        at(json!([u64::MAX - 32, u64::MAX])),
        at(json!(null)),
        u64::MAX.to_le_bytes().into(),
    ] {
        sample.write(BLOB, content);
        sample.expect("validate .", 1, NOT_WHOLE);
    }
    sample.write(BLOB, (1_u64 << 35).to_le_bytes());
    File::options().write(true).open(sample.path(BLOB)).unwrap().set_len(1 << 36).unwrap();
    sample.expect("validate .", 1, NOT_WHOLE);
    fs::remove_file(sample.path(BLOB)).unwrap();
    fs::create_dir(sample.path(BLOB)).unwrap();
    sample.expect("validate .", 1, "blob/a is not a plain file");
}
